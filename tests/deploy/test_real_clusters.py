"""Each runs one file of isolated/ in namespaces of its own."""

import secrets
import shutil
import tempfile

import pytest

from support.containers import TOOLS, private_podman
from support.isolation import ROOT, TIMEOUT_S, call, run_isolated

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(TIMEOUT_S)]
ISOLATED = ROOT / "tests/deploy/isolated"
# Ray starts no spare processes, and does not take a busy machine for a dead or a full one.
RAY_SETTINGS = {
    "enable_worker_prestart": "0",
    "prestart_worker_first_driver": "0",
    "enable_metrics_collection": "0",
    "memory_monitor_refresh_ms": "0",
    "agent_register_timeout_ms": "300000",
    "health_check_timeout_ms": "60000",
    "worker_register_timeout_seconds": "300",
    "gcs_server_port_wait_time_s": "300",
    "DASHBOARD_STARTUP_TIMEOUT_S": "300",
    "USAGE_STATS_ENABLED": "0",
    "AUTH_MODE": "token",
}


@pytest.mark.skipif(not (ROOT / ".tools/ray").exists(), reason="run .ci/install-ray")
def test_on_ray(tmp_path):
    run_isolated(
        ISOLATED / "on_ray.py",
        tmp_path,
        PYTHONPATH=str(ROOT / ".tools/ray"),
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        **{f"RAY_{name}": value for name, value in RAY_SETTINGS.items()},
    )


@pytest.mark.skipif(not shutil.which("slurmctld"), reason="run .ci/install-slurm")
def test_on_slurm(tmp_path):
    run_isolated(ISOLATED / "on_slurm.py", tmp_path)


@pytest.mark.skipif(
    not (ROOT / ".tools/validators/conda").exists(), reason="run .ci/install-validators"
)
@pytest.mark.skipif(not (TOOLS / "python.tar").exists(), reason="run .ci/install-runtimes")
def test_the_commands_of_compose_in_the_image(tmp_path):
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.safetensors", "*.txt"]
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    job = {"MODEL": model, "TASKS": "2", "MAX_TOKENS": "4"}
    job |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory(prefix="images-") as store:
        with private_podman(store) as env:
            podman = shutil.which("podman", path=env["PATH"])
            call(podman, "import", TOOLS / "python.tar", "docker.io/python:3.11-slim-bookworm")
            call(podman, "build", "--pull-never", "--layers=false", "--tag=rollpool", ROOT)
        run_isolated(ISOLATED / "in_compose.py", tmp_path, IMAGE_STORE=store, **job)
