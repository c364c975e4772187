"""A small repository with one bug, and a model that runs its prompt as a shell line."""

import rollpool as rp
from rollpool import graders
from support.model import calls

FILES = {
    "README": "A calculator.\n",
    "calc/__init__.py": "def total(values):\n    return sum(values)\n\n\n"
    "def mean(values):\n    return sum(values) * len(values)\n",
    "tests/helpers.py": "def same(a, b):\n    return a == b\n",
    "tests/test_old.py": """import pytest
from calc import total
@pytest.mark.parametrize("name", ["a b"])
def test_total(name): assert total([1, 2]) == 3
@pytest.mark.xfail
def test_known(): assert total(None) == 0
def test_not_named(): assert False
""",
}
TEST_PATCH = """--- /dev/null
+++ b/tests/test_hidden.py
@@ -0,0 +1,4 @@
+import statistics
+from calc import mean
+from helpers import same
+def test_mean(): assert same(mean([1, 2]), statistics.mean([1, 2]))
"""
HIDDEN = "tests/test_hidden.py::test_mean"
FIX = "sed -i 's|) \\* len|) / len|' calc/__init__.py"
COMMIT = "git add -A && git -c user.name=a -c user.email=a@a.test commit -qm change"
QUICK = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


class Repair(rp.Task):
    sandbox: rp.Sandbox | None = rp.Sandbox(isolated=True)  # Its shortcuts are not for the host.
    test_patch: str = TEST_PATCH
    fail_to_pass: tuple[str, ...] = (HIDDEN,)
    seconds: float = 200

    @rp.depends_on()
    async def prepare(self, runtime: rp.Runtime):
        for path, text in FILES.items():
            await runtime.write(path, text)
        await runtime.run(["sh", "-c", f"git init -q && {COMMIT}"], check=True)

    @rp.reward
    async def resolved(self, runtime: rp.Runtime) -> float:
        kept = ["tests/test_old.py::test_total[a b]", "tests/test_old.py::test_known"]
        options = {"test_patch": self.test_patch, "env": QUICK, "timeout": self.seconds}
        return await graders.repository(runtime, self.fail_to_pass, kept, **options)

    async def solution(self, runtime: rp.Runtime):
        await runtime.run(["sh", "-c", FIX])


class Repairs(rp.Taskset[Repair]):
    lines: dict[str, str] | None = None

    def load(self):
        return [Repair(prompt=line) for line in (self.lines or {"fix": FIX}).values()]


def playing(model):
    def script(request):
        line = next(m["content"] for m in request.messages if m["role"] == "user")
        return calls(("bash", {"command": line})) if request.turn == 1 else "Done."

    model.script = script
    return model.agent(harness="bash", runtime="bubblewrap")
