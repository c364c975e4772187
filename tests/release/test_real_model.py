import pytest

import rollpool as rp
from support.processes import rollpool

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]


def test_a_real_model_solves_word_problems_through_the_pool(tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    flags = ["--sampling", "temperature=0", "--max-tokens", 64, "--workers", 2, "--out", tmp_path]
    done = rollpool("run", "arithmetic", "-n", 12, "--local", "--model", model, *flags, seconds=500)
    assert done.returncode == 0, done.stderr
    traces = list(rp.read_traces(tmp_path))
    assert sorted(trace.task_index for trace in traces) == list(range(12))
    assert len({trace.last_reply for trace in traces}) == 12
    assert all(0 < trace.usage.completion_tokens <= 64 for trace in traces)
    assert any(trace.reward == 1 for trace in traces)
