"""Each runs one file of isolated/ in namespaces of its own."""

import secrets
import shutil

import pytest
from namespaces import ROOT, run_isolated

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]


@pytest.mark.skipif(not (ROOT / ".tools/ray").exists(), reason="run .ci/install-ray")
def test_on_ray(tmp_path):
    run_isolated(
        "on_ray.py",
        tmp_path,
        PYTHONPATH=str(ROOT / ".tools/ray"),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )


@pytest.mark.skipif(not shutil.which("slurmctld"), reason="run .ci/install-slurm")
def test_on_slurm(tmp_path):
    run_isolated("on_slurm.py", tmp_path)


@pytest.mark.skipif(
    not (ROOT / ".tools/validators/conda").exists(), reason="run .ci/install-validators"
)
def test_the_commands_of_compose(tmp_path):
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.safetensors", "*.txt"]
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    run_isolated(
        "in_compose.py", tmp_path, MODEL=model, TASKS="2", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1"
    )
