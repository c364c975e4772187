"""deploy/modal/, as far as Modal's library goes with no account."""

import json
import os
import subprocess
import sys
import urllib.request

import pytest

from support.isolation import ROOT

MODAL = ROOT / ".tools/validators/modal"
pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not MODAL.exists(), reason="run .ci/install-validators"),
]

# It prints the command in place of starting it, since that would listen on every address.
INSPECT = """
import json, pathlib, runpy, subprocess, sys, modal
file = runpy.run_path(sys.argv[1])
assert list(file["app"].registered_web_endpoints) == ["serve"]
is_left_out = modal.FilePatternMatcher.from_file(file["root"] / ".dockerignore")
assert not any(is_left_out(pathlib.Path(p)) for p in ["constraints.txt", "rollpool/pool.py"])
assert all(is_left_out(pathlib.Path(p)) for p in [".git/config", "runs/a/traces.jsonl", "pool.key"])
subprocess.Popen = lambda command: print(json.dumps(command))
file["serve"].local()
"""


def test_modal_accepts_the_app_and_its_command_serves(cluster, model, tmp_path):
    env = os.environ | {"ENVIRONMENT_API_KEY": "key", "OPENAI_BASE_URL": model.url}
    inspect = [sys.executable, "-c", INSPECT, ROOT / "deploy/modal/task_app.py"]
    own = {"PYTHONPATH": str(MODAL), "MODAL_CONFIG_PATH": str(tmp_path / "none.toml")}
    command = json.loads(subprocess.check_output(inspect, env=env | own, timeout=120))
    command[command.index("0.0.0.0:8100")] = "0"
    (data := tmp_path / "problems.jsonl").write_text('{"problem": "6*7?", "answer": "42"}\n')
    url = cluster.start([*command, "--set", f"path={data}"], env=env).stdout.readline().strip()
    model.script = lambda request: r"\boxed{42}"
    body = json.dumps({"tasks": [0], "model": "m"}).encode()
    with urllib.request.urlopen(
        urllib.request.Request(f"{url}/traces", body, {"X-API-Key": "key"})
    ) as reply:
        assert json.load(reply)["reward"] == 1
