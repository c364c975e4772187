"""Naming and installing agents. The `npm` here is a script, so that a test can hold it."""

import os
import signal

import psutil
import pytest

import rollpool as rp
from support.processes import is_running, wait_until
from support.quiz import Quiz

NPM = """#!/bin/sh
echo $$ $PPID "$@" >>{folder}/calls
case "$*" in *@9.9.9*) echo "No matching version" >&2; exit 1;; esac
while [ "$1" != --prefix ]; do shift; done
mkdir -p "$2/node_modules/claude"
until [ -e {folder}/go ]; do sleep 0.05; done
printf '#!/bin/sh\\n' >"$2/node_modules/claude/claude"
chmod +x "$2/node_modules/claude/claude"
"""


@pytest.fixture
def installs(tmp_path, monkeypatch):
    (tmp_path / "npm").write_text(NPM.format(folder=tmp_path))
    (tmp_path / "npm").chmod(0o755)
    (tmp_path / "calls").touch()
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("ROLLPOOL_AGENT_CACHE", str(tmp_path / "cache"))
    return lambda: [line.split() for line in (tmp_path / "calls").read_text().splitlines()]


def test_a_name_gets_the_pinned_version_unless_it_has_one(model):
    assert model.agent(harness="codex").harness == "codex@0.177.3"
    assert model.agent(harness="codex@0.178.0-alpha.1").harness == "codex@0.178.0-alpha.1"


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("codex@latest", "not an exact version"),
        ("codex@1.2.3/../x", "not an exact version"),
        ("codex@", "not an exact version"),
        ("bash@1.2.3", "give 'tools', 'bash', 'codex'"),
        ("claude", "'claude-code'"),
    ],
)
def test_a_wrong_name_or_version_is_refused(model, name, complaint):
    with pytest.raises(ValueError, match=complaint):
        model.agent(harness=name)


@pytest.mark.slow
def test_racing_workers_install_once_and_again_if_the_installer_dies(installs, model, tmp_path):
    agent = model.agent(harness="claude-code@2.0.1")
    with rp.Pool(workers=3) as pool:
        wait_until(lambda: len(pool.status()["workers"]) == 3, "the workers")
        futures = [pool.submit(Quiz(), task, agent) for task in Quiz().load()]
        [(npm, worker, *arguments)] = wait_until(installs, "the install")
        npm = psutil.Process(int(npm))
        assert int(worker) in [each["pid"] for each in pool.status()["workers"]]
        os.kill(int(worker), signal.SIGKILL)
        wait_until(lambda: len(installs()) == 2 and not is_running(npm), "another install")
        assert not list(tmp_path.glob("cache/*/claude-code@2.0.1"))
        (tmp_path / "go").touch()
        traces = [future.result(90) for future in futures]
    assert arguments[-1].endswith("@2.0.1")
    assert len(installs()) == 2
    # No rollout had begun, so none has lost an attempt or any of its time.
    assert [(t.stop_reason, t.attempts) for t in traces] == [("no_model_call", 1)] * 4
    left = sorted(path.name for path in tmp_path.glob("cache/*/*"))
    assert left == ["claude-code@2.0.1", "claude-code@2.0.1.lock"]


@pytest.mark.slow
def test_a_failed_install_says_why_and_leaves_nothing(installs, model, tmp_path):
    with rp.Pool(workers=1) as pool, pytest.raises(Exception, match="No matching version"):
        list(pool.run(Quiz(), model.agent(harness="claude-code@9.9.9")))
    assert [path.suffix for path in tmp_path.glob("cache/*/*")] == [".lock"]
