"""compose.yaml and deploy/, before the real validators."""

import shutil
import sys
import zipfile
from functools import partial

import pytest

from support.isolation import ROOT, call

TOOLS = ROOT / ".tools/validators"
pytestmark = [
    pytest.mark.heavy,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not (TOOLS / "conda").exists(), reason="run .ci/install-validators"),
]


def test_compose_and_the_batch_scripts_are_valid():
    call(TOOLS / "conda/bin/docker-compose", "--profile", "job", "config", "--quiet", cwd=ROOT)
    call(TOOLS / "conda/bin/shellcheck", *ROOT.glob("deploy/slurm/*.sbatch"))


def test_the_package_builds_from_what_the_image_is_sent(tmp_path):
    # Other tests write into the caches meanwhile.
    copy_tree = partial(shutil.copytree, ignore=shutil.ignore_patterns("__pycache__"))
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line.startswith("!"):
            copy = copy_tree if (ROOT / line[1:]).is_dir() else shutil.copy
            copy(ROOT / line[1:], tmp_path / line[1:])
    call(sys.executable, "-m", "uv", "build", "--wheel", "--python", sys.executable, tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert len([name for name in wheel.namelist() if name.endswith("py.typed")]) == 5


def test_kubernetes_manifests_are_valid_and_fit_together(tmp_path):
    import yaml

    text = call(TOOLS / "conda/bin/kubectl", "kustomize", ROOT / "deploy/kubernetes")
    (tmp_path / "all.yaml").write_text(text)
    verdicts = call(TOOLS / "python/bin/kubernetes-validate", "--strict", tmp_path / "all.yaml")
    objects = {item["kind"]: item for item in yaml.safe_load_all(text)}
    assert verdicts.count("passed for resource") == len(objects) == 4, verdicts

    # What no schema can tell.
    service, broker, workers, scaler = (
        objects[kind]["spec"]
        for kind in ("Service", "StatefulSet", "Deployment", "HorizontalPodAutoscaler")
    )
    for spec in (broker, workers):
        assert spec["selector"]["matchLabels"] == spec["template"]["metadata"]["labels"]
    assert service["selector"] == broker["selector"]["matchLabels"]
    assert scaler["scaleTargetRef"]["name"] == objects["Deployment"]["metadata"]["name"]
    pod = workers["template"]["spec"]
    flags = dict(flag.split("=") for flag in pod["containers"][0]["args"][2:])
    assert flags["--workers"] == scaler["metrics"][0]["external"]["target"]["averageValue"]
    assert pod["terminationGracePeriodSeconds"] > int(flags["--grace"]) + 8
