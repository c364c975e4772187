"""Agents known by name in containers: one is a native program, and the other is in Python."""

import pytest

from support.named_agents import NO_INTERPRETERS, require_installed, steps
from support.quiz import play, tool_results

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("isolating", ["docker", "apptainer"], indirect=True)
@pytest.mark.parametrize("name", ["claude-code", "mini-swe-agent"])
def test_it_needs_no_node_or_python_in_the_image(isolating, model, name):
    require_installed(name)
    model.script = steps(name, f"{NO_INTERPRETERS}; touch /.rollpool-agents/* 2>&1")
    trace = play(isolating.pool, model.agent(harness=name, **isolating()))
    assert (trace.error, trace.stop_reason) == (None, "completed"), trace.stop_detail
    result = str(tool_results(trace)[0])
    assert "has 0 of them" in result and "Read-only file system" in result
