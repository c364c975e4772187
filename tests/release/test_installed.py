"""The package as users get it: built, and installed outside the checkout."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = [
    "rollpool",
    "rollpool_broker",
    "rollpool_episode",
    "rollpool_protocol",
    "rollpool_worker",
]
pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, requirement):
    call(sys.executable, "-m", "venv", folder / "venv")
    call(folder / "venv/bin/pip", "install", "-c", ROOT / "constraints.txt", requirement)
    return folder / "venv/bin/rollpool"


def check_a_run(command, folder, model):
    (folder / "sums.csv").write_text("question,answer\nSix sevens?,42\nTwo twos?,4\n")
    flags = ["--model", "m", "--base-url", model.url, "--out", "out"]
    call(command, "run", "sums.csv", *flags, cwd=folder)
    summary = json.loads((folder / "out/summary.json").read_text())
    assert (summary["ok"], summary["mean_reward"]) == (2, 0.5)


def test_from_a_wheel(tmp_path, model):
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, ROOT)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert sorted(name for name in names if name.endswith("py.typed")) == [
        f"{package}/py.typed" for package in PACKAGES
    ]
    assert any(name.endswith("/licenses/LICENSE") for name in names)
    command = install(tmp_path, wheel)
    check_a_run(command, tmp_path, model)

    local = [command, "run", "arithmetic", "-n", "1", "--model", "m", "--local"]
    refused = subprocess.run(local, capture_output=True, text=True, cwd=tmp_path)
    assert refused.returncode == 2
    assert "rollpool[local]" in refused.stderr and "Traceback" not in refused.stderr


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_from_a_git_url(tmp_path, model):
    check_a_run(install(tmp_path, f"git+{ROOT.as_uri()}"), tmp_path, model)
