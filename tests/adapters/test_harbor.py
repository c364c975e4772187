import json
import os
import shutil
import subprocess
from contextlib import closing
from types import SimpleNamespace

import pytest
from environments_kit import TOOLS, kill_worker_at_turn, python_of

import rollpool as rp
from rollpool.adapters.harbor import Harbor
from rollpool.adapters.harbor.container import Container
from rollpool.serving.catalogue import Catalogue
from rollpool_episode.api.runtime import Result
from support.agents import steps
from support.processes import rollpool
from support.quiz import tool_results
from support.sandboxes import require_bubblewrap

IMAGE = '[environment]\ndocker_image = "example/image:1"\n'
CHECK = """#!/bin/bash
[ "$(cat greeting)" = "${WANTED:-hello}" ]
echo $((1 - $?)) > /logs/verifier/reward.txt
"""
FULL = """
schema_version = "1.4"
artifacts = ["/app/greeting"]
[task]
name = "us/full"
[metadata]
difficulty = "easy"
[agent]
timeout_sec = 90
[verifier]
timeout_sec = 70
env = { WANTED = "${WORD:-hi}" }
[environment]
docker_image = "example/image:1"
build_timeout_sec = 80
cpus = 0.5
memory_mb = 512
storage_mb = 64
workdir = "/app"
env = { NAME = "world" }
network_mode = "allowlist"
allowed_hosts = ["*.Example.test", "192.0.2.0/24"]
healthcheck = { command = "test -f seen || ! touch seen", interval_sec = 0.01 }
[[environment.mcp_servers]]
name = "place"
transport = "stdio"
command = "bash"
args = ["server.sh"]
"""
OLD = 'version = "1.0"\n' + IMAGE + 'memory = "1.5G"\nstorage = "300M"\nallow_internet = false\n'
SERVER = r"""
while read -r line; do
  [[ $line =~ \"id\":([^,}]+) ]] || continue
  case $line in
    *'"initialize"'*) body='"result":{"protocolVersion":"2025-06-18","capabilities":{"tools":{}},'
      body+='"serverInfo":{"name":"place","version":"1"}}';;
    *tools/list*) body='"result":{"tools":[{"name":"where","inputSchema":{"type":"object"}}]}';;
    *tools/call*) body='"result":{"content":[{"type":"text","text":"'$PWD'"}]}';;
    *) body='"error":{"code":-32601,"message":"unknown"}';;
  esac
  echo '{"jsonrpc":"2.0","id":'"${BASH_REMATCH[1]},$body}"
done
"""
AS_HARBOR_READS = """
import json, sys
from harbor.models.task.task import Task
def read(task):
    env, mb = task.config.environment, lambda size: size and size << 20
    policy = task.config.agent.explicit_phase_policy() or env.resolve_baseline()
    chosen = task.file_filter.select(task.paths.tests_dir).relative_paths
    return [
        task.name, task.instruction, env.docker_image, env.cpus, mb(env.memory_mb),
        mb(env.storage_mb), policy.network_mode.value, sorted(policy.allowed_hosts),
        env.build_timeout_sec, task.config.agent.timeout_sec, task.config.verifier.timeout_sec,
        env.workdir, env.env, task.config.verifier.env, task.config.metadata,
        env.healthcheck and env.healthcheck.model_dump(),
        [[s.name, s.transport, s.url, s.command, s.args] for s in env.mcp_servers],
        sorted(str(path) for path in chosen if (task.paths.tests_dir / path).is_file()),
    ]
print(json.dumps([read(Task(folder)) for folder in sys.argv[1:]]))
"""


def write_task(folder, toml=IMAGE + 'network_mode = "no-network"', files=None):
    usual = {"instruction.md": "Greet.", "task.toml": toml, "tests/test.sh": CHECK}
    for name, text in (usual | (files or {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    require_bubblewrap()
    if not (archive := TOOLS / "runtimes/image.tar").exists():
        pytest.skip("needs an image; .ci/install-runtimes makes it")
    folder = tmp_path_factory.mktemp("root")
    subprocess.run(["tar", "-xf", archive, "-C", folder, "--no-same-owner"], check=True)
    yield str(folder)
    shutil.rmtree(folder)


def bash(*lines):
    return steps(*[("bash", {"command": line}) for line in lines])


def submit(pool, model, folder, root, **settings):
    taskset = Harbor(path=folder, image=root, **settings)
    return pool.submit(taskset, *taskset.load(), model.agent(harness="bash", runtime="bubblewrap"))


@pytest.mark.parametrize(
    ("toml", "files", "named"),
    [
        (IMAGE + "gpus = 1", {}, "environment.gpus"),
        (IMAGE + 'os = "Windows"', {}, "environment.os"),
        (IMAGE + '[agent]\nnetwork_mode = "no-network"', {}, "network_mode that differs"),
        (IMAGE + '[[verifier.collect]]\ncommand = "a"\nservice = "db"', {}, "service 'db'"),
        (IMAGE + 'env = { KEY = "${MY_KEY}" }', {}, r"\$MY_KEY.*pass_env"),
        (IMAGE + 'mcp_servers = [{name = "a", url = "http://db:1/sse"}]', {}, "MCP server 'a'"),
        (IMAGE + 'mcp_servers = [{name = "a", url = "http://10.0.0.1/sse"}]', {}, "own network"),
        ('schema_version = "2.0"\n' + IMAGE, {}, "schema_version 2.0"),
        ('[environment]\ndocker_image = "/srv/root"', {}, "no registry's"),
        ('[environment]\ndocker_image = "dir:/srv/root"', {}, "no registry's"),
        (IMAGE + '[verifier.environment]\ndocker_image = "/srv/root"', {}, "no registry's"),
        (IMAGE, {"environment/docker-compose.yaml": ""}, "docker-compose.yaml"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, toml, files, named):
    write_task(tmp_path / "hard", toml, files)
    write_task(tmp_path / "plain")
    with pytest.raises(rp.UsageError, match=f"hard asks for .*{named}"):
        Harbor(path=tmp_path).load()
    assert [task.id for task in Harbor(path=tmp_path, skip_unsupported=True).load()] == ["plain"]


def test_broken_folders_are_named(tmp_path):
    with pytest.raises(rp.UsageError, match="holds no Harbor task"):
        Harbor(path=tmp_path).load()
    for toml, cause in ("[agent", "cannot be read"), ("agent.timeout_sec = -1", "agent.timeout"):
        with pytest.raises(rp.UsageError, match=cause):
            Harbor(path=write_task(tmp_path / "task", toml)).load()
    (tmp_path / "private").write_text("mine")
    (write_task(tmp_path / "task") / "tests/link").symlink_to(tmp_path / "private")
    with pytest.raises(rp.UsageError, match="leads out"):
        Harbor(path=tmp_path).load()


def test_an_agent_that_could_only_score_zero_is_refused(tmp_path, model):
    taskset = Harbor(path=write_task(tmp_path))
    with pytest.raises(rp.UsageError, match="need the runtime"):
        taskset.seats(model.agent(harness="bash"))
    with pytest.raises(rp.UsageError, match="need a shell"):
        taskset.seats(model.agent(runtime="docker"))


async def test_an_http_caller_cannot_write_a_task_that_reads_the_workers_variables(tmp_path):
    with closing(Catalogue(Harbor(path=write_task(tmp_path)), None, list)) as catalogue:
        await catalogue.open()
        fields = (await catalogue.at(0)).model_dump(mode="json")
        with pytest.raises(rp.UsageError, match="only by their positions"):
            catalogue.read(fields | {"pass_env": ["KEY"], "env": {"SEEN": "${KEY}"}})


@pytest.mark.parametrize(
    ("script", "first"),
    [
        (CHECK, "reward.txt"),
        (CHECK + "grade > reward.json", "reward.json"),
        (CHECK + "rewardkit /tests", "reward.json"),
        ("grade", "reward.json"),
    ],
    ids=["text", "both", "rewardkit", "neither"],
)
def test_a_reward_file_that_the_tests_never_name_does_not_come_first(tmp_path, script, first):
    (task,) = Harbor(path=write_task(tmp_path, files={"tests/test.sh": script})).load()
    assert task.steps[0].verifier.prefers_text == (first == "reward.txt")


def test_a_link_within_the_task_is_followed(tmp_path):
    write_task(tmp_path, files={"shared/data": "both use it"})
    (tmp_path / "tests/linked").symlink_to("../shared")
    (task,) = Harbor(path=tmp_path).load()
    assert dict(task.steps[0].verifier.tests[0].contents())["linked/data"] == b"both use it"


def test_only_the_compose_file_that_harbor_reads_is_refused(tmp_path):
    files = {"environment/Dockerfile": "FROM a", "environment/docker-compose.yml": ""}
    (task,) = Harbor(path=write_task(tmp_path, "", files)).load()
    assert task.sandbox.build == rp.Folder(tmp_path / "environment")


def test_links_that_lead_in_a_circle_give_each_task_once(tmp_path):
    write_task(tmp_path / "one")
    (tmp_path / "up").symlink_to(tmp_path)
    assert [task.id for task in Harbor(path=tmp_path).load()] == ["one"]


@pytest.mark.parametrize("stalled", [True, False])
async def test_a_step_that_hangs_is_a_fault_only_if_the_sandbox_has_stalled(stalled):
    async def read(path):
        raise TimeoutError if stalled else FileNotFoundError

    async def run(command, timeout):
        return Result(137, "", "", timed_out=True)

    with pytest.raises(rp.InfrastructureError if stalled else rp.UsageError, match="'true'"):
        await Container(SimpleNamespace(run=run, read=read)).shell("true")


@pytest.mark.heavy
def test_folders_are_read_as_harbor_reads_them(tmp_path):
    ignoring = {"tests/.harborignore": "*.log\nout/", "tests/a/.harborignore": "!kept.log"}
    ignoring |= dict.fromkeys(["tests/x.log", "tests/a/kept.log", "tests/a/out/y", "tests/a/z"], "")
    marked = "<!-- a CANARY -->\n# canary 2\n\n# Title\n# canary stays\n"
    phases = '[agent]\nnetwork_mode = "no-network"\n[verifier]\nnetwork_mode = "no-network"\n'
    served = IMAGE + 'mcp_servers = [{name = "a", url = "https://tools.example.test/sse"}]'
    folders = [
        write_task(tmp_path / "a", FULL, ignoring),
        write_task(tmp_path / "b", OLD, {"instruction.md": marked}),
        write_task(tmp_path / "c", IMAGE + phases),
        write_task(tmp_path / "d", served),
    ]
    command = [python_of("harbor"), "-W", "ignore", "-c", AS_HARBOR_READS, *folders]
    expected = json.loads(subprocess.check_output(command, timeout=100))
    modes = {"open": "public", "closed": "no-network", None: "allowlist"}
    for task, theirs in zip(Harbor(path=tmp_path).load(), expected, strict=True):
        box, verifier = task.sandbox, task.steps[0].verifier
        assert theirs == [
            *(task.id, task.prompt, box.image, box.cpus, box.memory_bytes, box.disk_bytes),
            *(modes[box.network], list(box.allow)),
            *(task.timeouts["setup"], task.timeouts.get("rollout"), verifier.timeout_s),
            *(task.workdir, task.env, verifier.env, task.metadata),
            task.healthcheck and task.healthcheck.model_dump(),
            [[s.name, s.transport, s.url, s.command, s.args] for s in task.mcp_servers],
            sorted(name for name, _ in verifier.tests[0].contents()),
        ]


@pytest.mark.heavy
def test_a_task_runs_in_a_root_folder_from_the_command_line(root, model, tmp_path):
    write_task(tmp_path / "tasks/full", FULL, {"environment/server.sh": SERVER})
    look = "echo $PWD $NAME $(id -u) ${WANTED:-hidden}; ls -d seen /tests /solution 2>/dev/null"
    model.script = steps(
        ("where", {}),
        ("bash", {"command": f"{look}; echo hi > greeting; touch /usr/bin/mine"}),
    )
    flags = "--model", "m", "--base-url", model.url, "--harness", "bash", "--runtime", "bubblewrap"
    flags += "--set", f"image={root}", "--workers", 1, "--out", "out"
    done = rollpool("run", "harbor:tasks", *flags, cwd=tmp_path, env={"WORD": "not passed"})
    assert done.returncode == 0, done.stderr
    (trace,) = rp.read_traces(tmp_path / "out/traces.jsonl")
    where, seen = tool_results(trace)
    assert (where, seen.split()) == ("/app", ["/app", "world", "0", "hidden", "seen"])
    assert (trace.reward, trace.artifacts["/app/greeting"].content) == (1, "hi\n")
    assert not os.path.exists(f"{root}/usr/bin/mine")


@pytest.mark.heavy
def test_validate_runs_the_reference_solution(root, tmp_path):
    write_task(tmp_path / "good", files={"solution/solve.sh": "echo hello > greeting"})
    write_task(tmp_path / "wrong", files={"solution/solve.sh": "echo bye > greeting"})
    flags = "--runtime", "bubblewrap", "--set", f"image={root}"
    good, wrong = (
        rollpool("validate", f"harbor:{tmp_path / n}", *flags) for n in ("good", "wrong")
    )
    assert good.returncode == 0, good.stdout + good.stderr
    assert wrong.returncode == 1 and "the solution scores 0" in wrong.stdout


@pytest.mark.heavy
@pytest.mark.parametrize(
    "mess",
    [
        "echo '{\"reward\": 1}' > /logs/verifier/reward.json",
        "mkdir -p /tests/test.sh /logs/verifier/reward.txt; chmod 0 /logs/verifier /tests",
        "rm -r /logs; touch /logs /tests",
        "rm $(type -ap bash)",
    ],
)
def test_an_agents_mess_is_scored_as_a_failure(pool, root, model, tmp_path, mess):
    model.script = bash(mess)
    trace = submit(pool, model, write_task(tmp_path), root).result(240)
    assert (trace.error, trace.reward) == (None, 0)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("script", "key", "outcome"),
    [
        ("echo 1 > reward.txt; echo '{\"a\": 0.5}' > reward.json", "reward", 0.5),
        ('echo \'{"a": 1, "b": 0.25}\' > reward.json', "b", 0.25),
        ('echo \'{"a": 1, "b": 0}\' > reward.json', "reward", "reward_key to one of: a, b"),
    ],
)
def test_reward_files(pool, root, model, tmp_path, script, key, outcome):
    folder = write_task(tmp_path, files={"tests/test.sh": f"cd /logs/verifier; {script}"})
    trace = submit(pool, model, folder, root, reward_key=key).result(240)
    if isinstance(outcome, str):
        assert trace.error.kind == "scoring" and outcome in trace.error.message
    else:
        assert trace.reward == outcome


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("kill -9 $PPID", "killed by SIGKILL"),
        ("echo 1 > /logs/verifier/reward.txt; kill $PPID", "killed by SIGTERM"),
        ("echo Oh dear; exit 3", "status 3, and wrote neither"),
        ("touch /logs/verifier/reward.txt", "must hold one number"),
        ("echo nan > /logs/verifier/reward.txt", "must hold one number"),
        ("mkdir /logs/verifier/reward.json", "Is a directory"),
        ("while :; do printf %100000s x; done", "printed over"),
        ("for n in 1 2 3; do head -c 30000000 /dev/zero > $n; done; sleep 60", "bytes of disk"),
    ],
)
def test_tests_that_the_agents_code_brings_down_score_zero(
    pool, root, model, tmp_path, code, words
):
    model.script = steps(("write_file", {"path": "solve.sh", "text": code}))
    toml = IMAGE + 'network_mode = "no-network"\nstorage_mb = 64'
    folder = write_task(tmp_path, toml, {"tests/test.sh": "bash solve.sh; exit $?"})
    trace = submit(pool, model, folder, root).result(240)
    assert (trace.error, trace.reward, trace.stop_reason) == (None, 0, "workspace_broken")
    assert words in trace.stop_detail


@pytest.mark.heavy
def test_tests_that_overrun_score_zero(pool, root, model, tmp_path):
    toml = OLD + "[verifier]\ntimeout_sec = 0.2"
    folder = write_task(tmp_path, toml, {"tests/test.sh": "sleep 600"})
    trace = submit(pool, model, folder, root).result(240)
    assert (trace.reward, trace.metrics) == (0, {"tests_timed_out": 1})


@pytest.mark.heavy
def test_the_work_is_rebuilt_after_a_lost_worker(pool, root, model, tmp_path):
    model.script, folder = (
        bash("printf hel >> greeting", "echo lo >> greeting"),
        write_task(tmp_path),
    )
    trace = kill_worker_at_turn(pool, model, 2, lambda: submit(pool, model, folder, root))
    assert (trace.attempts, trace.reward, len(model.requests)) == (2, 1, 4)


@pytest.mark.heavy
def test_the_root_is_copied_where_there_is_no_overlay(root, model, tmp_path, monkeypatch):
    real, older = shutil.which("bwrap"), tmp_path / "bwrap"
    older.write_text(f'#!/bin/sh\ncase "$*" in *--overlay*) exit 1;; esac\nexec {real} "$@"\n')
    older.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    model.script = bash("echo hello > greeting")
    with rp.Pool(workers=1) as pool:
        assert submit(pool, model, write_task(tmp_path / "task"), root).result(240).reward == 1
    assert not os.path.exists(f"{root}/workspace")
