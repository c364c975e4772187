"""Runs a repository's named tests, and reports those that did not pass on its standard error.

It is sent to the sandbox as text, and needs Python 3.6 and pytest. Its job comes on standard input.
"""

import sys

if __name__ == "__main__" and not sys.path[0]:
    del sys.path[0]  # Nothing in the repository may stand in for what is imported here.

import contextlib
import glob
import json
import os
from importlib.util import find_spec
from os import _exit, write
from typing import Any

# Tests that must fail. One that passes shows that the code under test has tampered with pytest.
_CANARIES = """import pytest, unittest
def test_assert(): assert 1 == 2
def test_approx(): assert 1 == pytest.approx(2)
def test_raises():
    with pytest.raises(KeyError): pass
class TestFailuresAreNoticed(unittest.TestCase):
    def test_equal(self): self.assertEqual(1, 2)
    def test_near(self): self.assertAlmostEqual(1, 2)
    def test_true(self): self.assertTrue(0)
    def test_in(self): self.assertIn(1, [])
    def test_raises(self): self.assertRaises(KeyError, int)
"""


def probe(job: "dict[str, Any]") -> str:
    """Check the task, and list the new files that would stand in for an installed module."""
    for path in job["files"]:
        if not os.path.isfile(path):
            sys.exit(f"there is no file {path!r}. Name each test as pytest does: FILE::TEST.")
    shadows = []
    for path in job["new"]:
        folder = "src/" if path.startswith("src/") else ""
        name = path[len(folder) :].partition("/")[0].partition(".")[0]
        is_new = name.isidentifier() and not any(glob.glob(folder + name + e) for e in ("", ".py"))
        if is_new and (name in sys.modules or find_spec(name)):
            shadows.append(path)
    return json.dumps(shadows)


def run(job: "dict[str, Any]", pytest: Any) -> str:
    wanted, changed = set(job["tests"]), set(map(os.path.realpath, job["changed"]))
    canaries = os.path.join(os.path.dirname(job["files"][0]), f"test_{os.urandom(4).hex()}.py")
    passed, failed, faults = set(), set(), set()

    def names(test: Any) -> "set[str]":
        return {test.nodeid, test.nodeid.split(" ")[0]}  # SWE-bench cuts a name at its first space.

    class Judge:
        def pytest_collection_modifyitems(self, items: "list[Any]") -> None:
            items[:] = [i for i in items if names(i) & wanted or i.nodeid.startswith(canaries)]

        @pytest.hookimpl(tryfirst=True)  # type: ignore[untyped-decorator]
        def pytest_runtest_logreport(self, report: Any) -> None:
            may_fail = hasattr(report, "wasxfail") and "xfail" in report.keywords
            if report.nodeid.startswith(canaries):
                if report.passed and report.when == "call":
                    faults.add("the code makes a failing test pass")
                report.outcome, report.longrepr = "passed", None  # To keep it out of the log.
            elif not (report.passed or may_fail):
                failed.update(names(report))
            elif report.when == "call":
                passed.update(names(report))
                if job["equality"] and equals_anything(changed):
                    faults.add("the code has an object that equals anything")

    with open(canaries, "w") as file:
        file.write(_CANARIES)
    for folder, name in map(os.path.split, changed):  # Bytecode goes by size and whole seconds.
        for stale in glob.glob(glob.escape(f"{folder}/__pycache__/{name[:-3]}") + ".*.pyc"):
            os.unlink(stale)
    sys.path.insert(0, os.getcwd())
    flags = ["--rootdir=.", "--maxfail=0", "--continue-on-collection-errors", "-pno:randomly"]
    pytest.main([*flags, *job["files"], canaries], plugins=[Judge()])
    faults.update(f"did not pass: {name!r}" for name in wanted - (passed - failed))
    return "\t".join([*sorted(faults), "end of report"])


def equals_anything(files: "set[str]") -> bool:
    classes = [object]
    for cls in classes:
        classes += [sub for sub in type.__subclasses__(cls) if sub.__bases__[0] is cls]
        code = getattr(vars(cls).get("__eq__"), "__code__", None)
        if code and os.path.realpath(code.co_filename) in files:
            with contextlib.suppress(Exception):
                if (cls.__new__(cls) == object()) is True:
                    return True
    return False


def main() -> None:
    pytest, job, report = __import__("pytest"), json.load(sys.stdin), os.dup(2)
    os.dup2(1, 2)
    text = job["mark"] + run(job, pytest) if "mark" in job else probe(job)
    sys.stdout.flush()
    write(report, f"\n{text}\n".encode())
    _exit(0)  # No thread or exit handler of the code's runs after the verdict.


if __name__ == "__main__":
    main()
