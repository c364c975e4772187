"""The hosted runtimes. No provider is asked: see support/provider.py."""

import importlib.util
import os
import socket
from pathlib import Path

import pytest

import rollpool as rp
from rollpool_worker.runtimes.hosted import relay
from rollpool_worker.runtimes.hosted.link import Link
from support.isolation import ROOT, TIMEOUT_S, run_isolated
from support.quiz import Question, play
from support.sandboxes import Workshop, require_bubblewrap

PYTHON = ROOT / ".tools/hosted/bin/python"


@pytest.mark.heavy
@pytest.mark.timeout(TIMEOUT_S)
def test_the_contract_of_every_runtime_and_that_of_a_provider(tmp_path):
    if not PYTHON.exists():
        pytest.skip("needs Harbor; .ci/install-hosted installs it")
    require_bubblewrap()
    names = (
        "test_every_runtime.py",
        "test_isolation.py",
        "test_fresh_sandbox.py",
        "test_task_folders.py",
        "isolated/at_a_provider.py",
    )
    files = [Path(__file__).parent / name for name in names]
    run_isolated(files, tmp_path, python=PYTHON, HOSTED_RUNTIME="daytona")


@pytest.mark.skipif(importlib.util.find_spec("harbor") is not None, reason="Harbor is installed")
def test_a_run_without_the_extra_is_refused(pool, model):
    with pytest.raises(rp.PoolError, match=r"'modal' needs .*rollpool\[hosted\]"):
        play(pool, model.agent(runtime="modal"), Question(), Workshop())


def frame(kind, number, body=b""):
    return relay.FRAME.pack(kind, number, len(body)) + body


@pytest.mark.parametrize(
    "sent",
    [
        lambda: relay.FRAME.pack(relay.DATA, 0, 1 << 31),
        lambda: frame(relay.DATA, 0, bytes(relay.CHUNK)) * 250,
        lambda: frame(relay.CONNECT, 0, b"80"),
        lambda: frame(relay.CONNECT, 1, b"../elsewhere"),
        lambda: frame(relay.OUTPUT, 1, b"80"),
    ],
    ids=["long", "flood", "taken-number", "no-port", "pipe"],
)
def test_the_worker_refuses_what_no_relay_sends_and_keeps_no_descriptor(tmp_path, sent):
    before = len(os.listdir("/dev/fd"))
    ours, theirs = socket.socketpair()
    link = Link(ours, tmp_path)
    with theirs, pytest.raises(ValueError):
        link.receive(sent())
    link.close()
    assert len(os.listdir("/dev/fd")) <= before
