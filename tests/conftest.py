import os
import signal
import tempfile

import pytest

import rollpool as rp
from support.containers import private_podman
from support.jitter import Jitter
from support.model import ScriptedModel
from support.processes import Cluster

# No test may reach a real model server, or send it a real key.
for name in list(os.environ):
    if name.startswith(
        ("OPENAI_", "ANTHROPIC_", "ROLLPOOL_KEY", "ROLLPOOL_HTTP_TOKEN", "MODAL_", "DAYTONA_")
    ):
        del os.environ[name]

os.environ["ROLLPOOL_AGENT_CACHE"] = os.path.realpath(f"{__file__}/../../.tools/agents")

# A shell starts background jobs with Ctrl-C ignored, which programs under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--jitter", metavar="SEED", help="pause tests and their processes at random")


def pytest_configure(config):
    state = tempfile.TemporaryDirectory(prefix="state-")  # So that no key goes in the home folder.
    os.environ["XDG_STATE_HOME"] = state.name
    config.add_cleanup(state.cleanup)
    if seed := config.getoption("jitter"):
        config.pluginmanager.register(Jitter(seed))


@pytest.fixture
def model():
    with ScriptedModel() as server:
        yield server


@pytest.fixture(scope="module")
def pool():
    """One worker, shared by the tests of a module that do it no harm."""
    with rp.Pool(workers=1) as pool:
        yield pool


@pytest.fixture(scope="session")
def podman():
    """The variables for a Podman and a Buildah of the tests' own, which hold one image."""
    with private_podman() as env:
        yield env


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()
    if cluster.log.exists():
        print(cluster.log.read_text())  # Shown when the test has failed.
