"""Each runs one file of isolated/ in namespaces of its own."""

import secrets
import shutil

import pytest

from support.isolation import ROOT, TIMEOUT_S, run_isolated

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
def test_the_commands_of_compose(tmp_path):
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.safetensors", "*.txt"]
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    job = {"MODEL": model, "TASKS": "2", "MAX_TOKENS": "4"}
    run_isolated(
        ISOLATED / "in_compose.py", tmp_path, HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", **job
    )
