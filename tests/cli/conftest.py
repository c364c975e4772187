import pytest
from cli_runs import Runs

from support.processes import Cluster


@pytest.fixture(scope="module")
def shared_broker(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("shared"))
    cluster.broker()
    cluster.node()
    yield cluster.address
    cluster.close()


@pytest.fixture
def runs(tmp_path, model, shared_broker):
    """On a pool that is already up. With `runs.broker = None`, each run starts its own."""
    return Runs(tmp_path, model.url, shared_broker)
