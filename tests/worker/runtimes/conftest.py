"""Each built-in runtime, as the fields that make an agent use it."""

import os
import shutil
import tempfile

import pytest

import rollpool as rp
from support.containers import IMAGE, or_skip
from support.sandboxes import require_bubblewrap

ISOLATING = [
    "bubblewrap",
    *(pytest.param(name, marks=pytest.mark.heavy) for name in ("docker", "apptainer")),
]
ANYWHERE = ["subprocess", *ISOLATING]
if "HOSTED_RUNTIME" in os.environ:  # test_hosted.py runs these tests again, with Harbor's Python.
    ANYWHERE = ISOLATING = [os.environ["HOSTED_RUNTIME"]]


@pytest.fixture(scope="session")
def docker_setup(podman):
    return podman, IMAGE


@pytest.fixture(scope="session")
def apptainer_setup(podman):
    if not shutil.which("apptainer", path=podman["PATH"]):
        pytest.skip("needs apptainer; .ci/install-runtimes installs it where micromamba is")
    or_skip("unshare", "--user", "--map-root-user", "--net", "true")
    with tempfile.TemporaryDirectory(prefix="apptainer-") as folder:
        or_skip("podman", "save", "-o", f"{folder}/image.tar", IMAGE, env=podman)
        env = podman | {"ROLLPOOL_IMAGE_CACHE": f"{folder}/cache"}
        yield env, f"docker-archive:{folder}/image.tar"


@pytest.fixture(scope="session")
def provider():
    from support.provider import MockProvider

    with MockProvider() as provider:
        yield provider


@pytest.fixture(scope="session")
def daytona_setup(provider):
    return provider.env, IMAGE


class Place:
    def __init__(self, request):
        self.name, self.env, self._image = request.param, {}, {}
        if self.name == "bubblewrap":
            require_bubblewrap()
        elif self.name != "subprocess":
            self.env, self._image["image"] = request.getfixturevalue(f"{self.name}_setup")
        with pytest.MonkeyPatch.context() as patch:
            for key, value in (self.env | {"WORKERS_SECRET": "hidden"}).items():
                patch.setenv(key, value)
            self.pool = rp.Pool(workers=1).__enter__()
        request.addfinalizer(lambda: self.pool.__exit__(None, None, None))

    def __call__(self, **sandbox):
        return {"runtime": self.name, "sandbox": rp.Sandbox(**self._image, **sandbox)}


@pytest.fixture(scope="module", params=ANYWHERE)
def anywhere(request):
    return Place(request)


@pytest.fixture(scope="module", params=ISOLATING)
def isolating(request):
    return Place(request)
