"""Each built-in runtime, as the fields that make an agent use it."""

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


@pytest.fixture(scope="module", params=["subprocess", *ISOLATING])
def anywhere(request):
    return Place(request)


@pytest.fixture(scope="module", params=ISOLATING)
def isolating(request):
    return Place(request)
