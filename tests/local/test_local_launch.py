"""The server as a child process: how it fails, and that it never outlives its parent."""

import subprocess
import sys

import psutil
import pytest

from rollpool.local.launch import local_server
from rollpool_protocol.errors import UsageError


@pytest.fixture
def fake_torch(tmp_path, monkeypatch):
    """Make the server's import of torch run the given code instead."""

    def install(code):
        (tmp_path / "torch.py").write_text(code)
        (tmp_path / "transformers.py").touch()
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    return install


def test_importing_the_launcher_loads_nothing_heavy():
    code = "import sys, rollpool.local.launch; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "aiohttp"} & set(loaded)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UsageError, match=r"pip install 'rollpool\[local\]'"), local_server("any"):
        pass


def test_a_server_that_dies_while_loading_is_reported(fake_torch):
    fake_torch("import os; print('noise', flush=True); os.kill(os.getpid(), 9)")
    with pytest.raises(UsageError, match="killed by signal 9"), local_server("any"):
        pass


def test_the_server_has_its_own_session_and_ends_with_a_killed_parent(fake_torch):
    fake_torch(
        "import os, time; print('ids', os.getpid(), os.getsid(0), flush=True); time.sleep(99)"
    )
    code = "from rollpool.local.launch import local_server; local_server('any').__enter__()"
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE) as parent:
        try:
            _, pid, session = next(x for x in parent.stderr if x.startswith(b"ids")).split()
        finally:
            parent.kill()
            parent.wait()
        assert pid == session
        parent.communicate(timeout=30)  # The pipe stays open for as long as the server lives.


@pytest.mark.heavy
def test_an_unknown_model_gets_one_message(monkeypatch, capfd):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    before = set(psutil.Process().children())
    with (
        pytest.raises(UsageError, match="cannot load the model 'no/such'"),
        local_server("no/such"),
    ):
        pass
    assert "Traceback" not in capfd.readouterr().err
    assert set(psutil.Process().children()) <= before
