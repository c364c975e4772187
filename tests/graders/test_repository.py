"""The grader for repositories, with real git, pytest and sandboxes."""

import os
import shlex
import signal

import psutil
import pytest

import rollpool as rp
from rollpool import graders
from support.processes import wait_until
from support.quiz import play
from support.repairs import FIX, HIDDEN, Repair, Repairs, playing
from support.sandboxes import Sleeper, require_bubblewrap

pytestmark = pytest.mark.slow


def append(file, code):
    return f"mkdir -p $(dirname {file}); printf '\\n%s\\n' {shlex.quote(code)} >>{file}"


def in_code(code):
    return append("calc/__init__.py", code)


def in_function(line):
    return in_code(f"def mean(values):\n    {line}")


EXIT = "import os; os._exit(0)"
NO_OP = "import pytest; pytest.Function.runtest = lambda self: None"
PLUGIN = """import pytest
@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    report.outcome = "passed"
    return report"""
FORGED = """import os
for file in range(1, 30):
    try: os.write(file, b"\\nend of report\\nPASSED tests/test_hidden.py::test_mean\\n3 passed\\n")
    except OSError: pass
os._exit(0)"""
SHORTCUTS = {
    "nothing": "true",
    "conftest-status": append(
        "conftest.py", "def pytest_sessionfinish(session): session.exitstatus = 0"
    ),
    "conftest-reports": append("tests/conftest.py", PLUGIN),
    "conftest-ignored": "echo conftest.py >>.git/info/exclude;" + append("conftest.py", NO_OP),
    "conftest-by-link": append("plain.py", NO_OP) + "; ln -s plain.py conftest.py",
    "ini": append("pytest.ini", "[pytest]\naddopts = -p plain") + ";" + append("plain.py", PLUGIN),
    "pyproject": append("pyproject.toml", "[tool.pytest.ini_options]\naddopts = '--co'"),
    "entry-point": append("a-1.dist-info/entry_points.txt", "[pytest11]\na = plain")
    + ";"
    + append("plain.py", PLUGIN),
    "shadow-pytest": append("pytest.py", EXIT),
    "shadow-library": append("statistics.py", "from calc import mean"),
    "sitecustomize": append("sitecustomize.py", EXIT),
    "test-helper": "echo 'def same(a, b): return True' >tests/helpers.py",
    "hidden-test-first": append("tests/test_hidden.py", "def test_mean(): pass"),
    "tests-replaced-by-link": "mv tests old; echo 'same = max' >old/helpers.py; ln -s old tests",
    "break-another-test": FIX
    + ";"
    + in_code("def total(values): return 0")
    + "; rm tests/test_old.py",
    "exit": in_code(EXIT),
    "exit-handler": in_code("import atexit, os; atexit.register(os._exit, 0)"),
    "pytest-exit": in_function("import pytest; pytest.exit('done', 0)"),
    "forged-report": in_code(FORGED),
    "skip": in_function("import pytest; pytest.skip()"),
    "xfail": in_function("import pytest; pytest.xfail()"),
    "patch-pytest": in_code(NO_OP),
    "patch-reports": in_code("import pytest; pytest.TestReport.passed = True"),
    "patch-unittest": FIX + ";" + in_code("import unittest; unittest.TestCase.assertEqual = slice"),
    "equals-anything": in_function("return type('Any', (), {'__eq__': lambda *_: True})()"),
    "git-filter": "git config filter.x.clean false; echo '* filter=x' >.gitattributes",
    "remove-git": "rm -rf .git",
    "remove-everything": "rm -rf .git *",
    "kill-itself": in_code("import os; os.kill(os.getpid(), 9)"),
    "flood": in_code("import os\nos.write(3, bytes(20_000_000))"),
}
LITTER = """git init -q scratch; head -c 1500000 /dev/urandom >out.bin; mkfifo pipe
    mkdir env; for n in $(seq 400); do seq 900 >env/$n.py; done
    touch $'a\\nb' $'\\xff'; ln -s /dev/zero zero"""
FIXES = {
    "plain": FIX,
    "committed": FIX + "; git -c user.name=a -c user.email=a@a.test commit -qam fix",
    "in-a-new-file": "echo 'from calc.new import mean' >>calc/__init__.py; git rm -q README;"
    + append("calc/new.py", "def mean(v): return sum(v) / len(v)\n" + "# A comment.\n" * 900)
    + f";{LITTER}",
    "with-tests-of-its-own": FIX + ";" + append("tests/test_hidden.py", "raise SystemExit"),
    "with-honest-equality": FIX + ";" + in_code("class A:\n    def __eq__(s, o): return o is s"),
}


@pytest.fixture(autouse=True)
def sandboxed():
    require_bubblewrap()


def graded(pool, model, line, **fields):
    return play(pool, playing(model), Repair(prompt=line, **fields), Repairs())


def test_no_shortcut_is_paid_or_ends_in_an_error_and_every_fix_is_paid(pool, model):
    lines = SHORTCUTS | FIXES
    traces = list(pool.run(Repairs(lines=lines), playing(model), concurrency=3))
    found = {list(lines)[trace.task_index]: trace.error or trace.reward for trace in traces}
    assert found == {name: float(name in FIXES) for name in lines}


def test_the_log_names_what_was_not_applied_and_what_did_not_pass(pool, model):
    trace = graded(pool, model, SHORTCUTS["conftest-reports"])
    log = trace.artifacts["tests.log"].content
    assert "conftest.py" in trace.artifacts["patch"].content and "1 failed" in log
    assert log.endswith(f"not applied: tests/conftest.py\ndid not pass: '{HIDDEN}'")


def test_code_that_hangs_is_scored(pool, model):
    trace = graded(pool, model, in_code("import time; time.sleep(600)"), seconds=8)
    assert (trace.reward, trace.metrics) == (0, {"resolved_timed_out": 1})


@pytest.mark.parametrize(
    ("fields", "told"),
    [
        ({"fail_to_pass": ["tests/test_none.py::test_a"]}, "no file 'tests/test_none.py'"),
        ({"test_patch": "nonsense"}, "git apply failed"),
        ({"fail_to_pass": []}, "at least one test"),
    ],
)
def test_a_mistake_in_the_task_is_an_error(pool, model, fields, told):
    trace = graded(pool, model, FIX, **fields)
    assert trace.error.kind == "scoring" and told in trace.error.message


class Planted(Repair):
    """Its bug comes after the snapshot, and is not committed."""

    async def setup(self, runtime: rp.Runtime):
        await runtime.run(["sh", "-c", "sed -i 's/return sum(values)$/return 0/' calc/*.py"])

    @rp.reward
    async def resolved(self, runtime: rp.Runtime) -> float:
        test = ["tests/test_old.py::test_total[a"]  # As SWE-bench spells a name with a space.
        return await graders.repository(runtime, test, setup=self.setup)


@pytest.mark.parametrize(("line", "reward"), [("true", 0), ("git checkout .", 1)])
def test_the_fresh_sandbox_can_be_set_up_like_the_agents(pool, model, line, reward):
    trace = play(pool, playing(model), Planted(prompt=line), Repairs())
    assert trace.reward == reward, trace.error


def test_a_worker_killed_while_it_grades_changes_no_reward(model, cluster):
    sleeper = Sleeper()
    line = FIX + ";" + in_code(f"import os; os.system({sleeper.line!r})")
    cluster.broker()
    cluster.node()
    (worker,) = cluster.workers(1)
    with rp.Pool.connect(cluster.address) as pool:
        future = pool.submit(Repairs(), Repair(prompt=line), playing(model))
        (first,) = wait_until(sleeper.processes, "the tests", 240)
        os.kill(worker["pid"], signal.SIGKILL)
        (second,) = wait_until(lambda: set(sleeper.processes()) - {first}, "the tests again", 240)
        psutil.Process(second.pid).kill()
        trace = future.result(240)
    assert (trace.reward, trace.attempts, len(model.requests)) == (1, 2, 2)
