import os
import subprocess
import sys
from pathlib import Path

import pytest

import rollpool as rp
from support.processes import ROLLPOOL
from support.sandboxes import require_bubblewrap


@pytest.mark.parametrize("flags", [[], ["--tools"]])
def test_a_new_package_validates(cli, flags):
    name = f"fresh{len(flags)}-tasks"
    cli("init", name, *flags)
    os.chdir(name)
    assert (
        "2 passed"
        in cli("validate", f"fresh{len(flags)}_tasks:Fresh{len(flags)}TasksTaskset", "-n2").stdout
    )


@pytest.mark.slow
def test_a_new_repository_task_passes_its_test_and_pays_no_shortcut(cli, monkeypatch):
    require_bubblewrap()
    cli("init", "repairs", "--repository")
    monkeypatch.chdir("repairs")
    assert "1 task: 1 passed" in cli("validate", "repairs:RepairsTaskset").stdout
    subprocess.run([sys.executable, "-m", "pytest", "-q"], check=True, timeout=200)


@pytest.mark.parametrize("name", ["9lives", "a b", "wordle", "json", "class", "x$y"])
def test_a_name_that_would_not_work_is_refused(cli, name):
    with pytest.raises(rp.UsageError, match=r"cannot name a package|is taken"):
        cli("init", name)
    assert not Path(name).exists()


def test_nothing_is_overwritten(cli):
    Path("mine").mkdir()
    Path("mine/README.md").write_text("notes")
    with pytest.raises(rp.UsageError, match="not empty"):
        cli("init", "mine")
    assert Path("mine/README.md").read_text() == "notes"


@pytest.mark.heavy
def test_it_passes_its_own_tests_and_is_found_by_name_once_installed(cli, tmp_path):
    def succeed(*command, **options):
        done = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    cli("init", "my-tasks", "--tools", "--harness")
    assert "4 passed" in succeed(
        sys.executable, "-m", "pytest", "-Werror::ResourceWarning", cwd="my-tasks"
    )
    succeed(
        sys.executable, "-m", "uv", "pip", "install", "--no-deps", "--target=site", "./my-tasks"
    )
    installed = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert "3 passed" in succeed(*ROLLPOOL, "validate", "my-tasks", "-n3", env=installed)
