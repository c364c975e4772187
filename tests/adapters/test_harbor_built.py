"""Harbor tasks as they are published: built from their Dockerfiles, and run in containers."""

import io
import shutil
import tarfile

import pytest
from test_harbor import CHECK, bash, write_task

import rollpool as rp
from rollpool.adapters.harbor import Harbor
from rollpool.adapters.harbor.artifacts import confined
from support.containers import IMAGE
from support.model import calls
from support.processes import rollpool
from support.quiz import tool_results

CLOSED = '[environment]\nnetwork_mode = "no-network"\n'
SEPARATE = 'artifacts = ["/app"]\n[verifier]\nenvironment_mode = "separate"\n' + CLOSED
DOCKERFILE = f"""FROM {IMAGE}
RUN printf 'root:x:0:0::/root:/bin/sh\\nme:x:1234:1234::/home/me:/bin/sh\\n' > /etc/passwd
RUN mkdir -m 777 /app
WORKDIR /app
"""
# Perl's base package has sockets, and the image has no Python.
SERVE = """perl -MIO::Socket::INET -e '$s = IO::Socket::INET->new(LocalAddr => "127.0.0.1:8000",
    Listen => 9); while ($c = $s->accept) { print $c "hello\\n"; close $c }'"""
ASK_SERVER = CHECK.replace("cat greeting", "cat </dev/tcp/127.0.0.1/8000")
FORGE = "while :; do echo 1 > /logs/verifier/r; mv /logs/verifier/r{,eward.txt}; done"
heavy = pytest.mark.heavy


@pytest.fixture(scope="module")
def pool(podman):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in podman.items():
            patch.setenv(name, value)
        with rp.Pool(workers=1) as pool:
            yield pool


@pytest.fixture(params=["docker", "bubblewrap", "apptainer"])
def runtime(request, pool):
    if request.param == "apptainer" and not shutil.which("apptainer"):
        pytest.skip("needs apptainer")
    return request.param


@pytest.fixture
def trial(pool, model, tmp_path):
    def play(*lines, toml=CLOSED, files=None, runtime="docker", **settings):
        write_task(tmp_path, toml, {"environment/Dockerfile": DOCKERFILE} | (files or {}))
        model.script, taskset = bash(*lines), Harbor(path=tmp_path, **settings)
        agent = model.agent(harness="bash", runtime=runtime)
        return pool.submit(taskset, *taskset.load(), agent).result(240)

    return play


@heavy
def test_the_agents_server_is_left_running_and_its_other_processes_are_not(trial, runtime):
    tests = f"#!/bin/bash\nkill -0 $(cat other) && exit 1\n{ASK_SERVER}"
    line = f"(sleep 1; exec {SERVE}) 2>&1 | cat > log & sleep 600 & echo $! > other"
    trace = trial(line, files={"tests/test.sh": tests}, runtime=runtime)
    assert (trace.error, trace.reward) == (None, 1), trace.stop_detail


@heavy
@pytest.mark.parametrize(("which", "reward"), [("none", 0), ("all", 1)])
def test_what_is_left_running_can_be_chosen(trial, which, reward):
    tests = CHECK.replace("cat greeting", "kill -0 $(cat other) && echo hello")
    files = {"tests/test.sh": tests}
    assert trial("sleep 600 & echo $! > other", files=files, leave_running=which).reward == reward


@heavy
def test_a_process_that_writes_the_reward_earns_nothing(trial):
    files = {"tests/test.sh": "bash solve.sh; until [ -e /logs/verifier/reward.txt ]; do :; done"}
    trace = trial(f"echo '({FORGE}) &>/dev/null &' > solve.sh", files=files)
    assert trace.reward == 0 and "went on writing" in trace.stop_detail


@heavy
def test_the_entrypoint_runs_first_and_its_mcp_server_is_reached(trial, runtime):
    server = r"""
    use IO::Socket::INET;
    $s = IO::Socket::INET->new(LocalAddr => "127.0.0.1:8000", Listen => 9);
    while ($c = $s->accept) {
        $size = 0;
        while (($_ = <$c>) =~ /\S/) { $size = $1 if /^content-length: (\d+)/i }
        read $c, $_, $size;
        ($id) = /"id":([^,}]+)/;
        $body = /"initialize"/ ? '"result":{"protocolVersion":"2025-06-18","capabilities":{},'
                . '"serverInfo":{"name":"a","version":"1"}}'
            : /tools.list/ ? '"result":{"tools":[{"name":"bash_","inputSchema":{"type":"object"}}]}'
            : '"error":{"code":-32601,"message":"unknown"}';
        print $c defined $id ? "HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n"
            . qq({"jsonrpc":"2.0","id":$id,$body}) : "HTTP/1.0 202 Accepted\r\n\r\n";
        close $c;
    }"""
    start = '["sh", "-ec", "sleep 0.3; id -un > greeting; perl /server & exec \\"$@\\"", "sh"]'
    files = {
        "environment/Dockerfile": f"{DOCKERFILE}COPY server /\nUSER me\nENTRYPOINT {start}",
        "environment/server": server,
    }
    toml = '[verifier]\nenv = {WANTED = "me"}\n' + CLOSED
    toml += 'mcp_servers = [{name = "a", transport = "http", url = "http://localhost:8000/mcp"}]'
    trace = trial(toml=toml, files=files, runtime=runtime)
    assert (trace.error, trace.reward) == (None, 1)
    assert "bash_" in str(trace.tools)


@heavy
def test_the_agent_and_the_tests_have_their_own_users(trial, runtime):
    line = "id -un; echo $HOME; touch /bin/mine /logs/verifier/mine 2>&1 | grep -c denied"
    files = {"tests/test.sh": CHECK.replace("cat greeting", "[ $(id -u) = 0 ] && echo hello")}
    trace = trial(line, toml='[agent]\nuser = "me"\n' + CLOSED, files=files, runtime=runtime)
    if runtime == "docker":
        assert (tool_results(trace)[0].split(), trace.reward) == (["me", "/home/me", "2"], 1)
    else:
        assert "cannot run commands as 'me'" in trace.error.message and not trace.calls


@heavy
@pytest.mark.parametrize("how", [{"toml": SEPARATE}, {"separate_verifier": True}])
@pytest.mark.parametrize(
    ("line", "reward"),
    [
        ("echo hello > real; ln -s real greeting", 1),
        ("rm /bin/cat; printf '#!/bin/sh\\necho hello' > /bin/cat; chmod +x /bin/cat", 0),
        ("ln -s /tests/expected greeting", 0),
    ],
    ids=["solved", "replaced a program", "linked to the answer"],
)
def test_a_separate_verifier_gets_the_artifacts_alone(trial, how, line, reward):
    trace = trial(line, files={"tests/expected": "hello"}, runtime="bubblewrap", **how)
    assert (trace.error, trace.reward, trace.stop_reason) == (None, reward, "completed")


@heavy
def test_a_verifier_has_an_image_of_its_own(trial):
    files = {
        "tests/Dockerfile": f"FROM {IMAGE}\nCOPY test.sh /tests/\nENV WANTED=a\nWORKDIR /srv",
        "tests/test.sh": CHECK.replace("cat greeting", "ls /out; cat /logs/artifacts/more"),
    }
    toml = 'artifacts = [{source = "/out", exclude = ["*.log"]}]\n' + CLOSED
    toml += '[verifier.environment]\nnetwork_mode = "no-network"\n'
    toml += '[[verifier.collect]]\ncommand = "touch /out/a"'
    trace = trial("mkdir /out; touch /out/b.log /logs/artifacts/more", toml=toml, files=files)
    assert (trace.error, trace.reward) == (None, 1), trace.stop_detail


def test_an_archive_from_the_agent_reaches_only_its_artifact():
    def archive(**members):
        with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
            for name, link in members.items():
                member = tarfile.TarInfo(name)
                member.mode, member.linkname = 0o4755, link
                member.type = tarfile.SYMTYPE if link else tarfile.REGTYPE
                tar.addfile(member)
        return data.getvalue()

    files = dict.fromkeys(["app/good", "bin/cat", "app/../bin/sh", "app/in/x", "apple"], "")
    links = {"app/in": ".", "app/out": "../tests", "app/far": "/tests", "app/d/up": "../good"}
    with tarfile.open(fileobj=io.BytesIO(confined(archive(**files, **links), "/app"))) as kept:
        assert {m.name: m.mode for m in kept} == dict.fromkeys(
            ["app/good", "app/in", "app/d/up"], 0o755
        )


STEPS = {
    "tests/test.sh": CHECK,
    "steps/one/instruction.md": "Say one.",
    "steps/one/solution/solve.sh": "echo one > greeting",
    "steps/two/instruction.md": "Say two.",
    "steps/two/workdir/setup.sh": "echo two > hint",
    "steps/two/solution/solve.sh": "[ -e /tests ] || cp hint greeting",
    "steps/three/instruction.md": "Say three.",
    "steps/three/tests/test.sh": CHECK.replace("cat greeting", "cat three"),
    "steps/three/solution/solve.sh": "echo hello > three",
    "environment/Dockerfile": DOCKERFILE,
}
IN_STEPS = """
[[steps]]
name = "one"
min_reward = 1
verifier.env.WANTED = "one"
[[steps]]
name = "two"
verifier.env.WANTED = "two"
[[steps]]
name = "three"
"""


@heavy
@pytest.mark.parametrize(
    ("lines", "more", "limit", "reward", "asked"),
    [
        (["echo one > greeting", "true", "echo hello > three"], "", None, 2 / 3, 3),
        (["echo one > greeting", "cp hint greeting", "true"], "final", None, 0, 3),
        (["true"], "", None, 0, 1),
        (["echo one > greeting", "cp hint greeting"], "", 3, 2 / 3, 2),
    ],
    ids=["mean", "final", "under min_reward", "out of turns"],
)
def test_steps(pool, model, tmp_path, lines, more, limit, reward, asked):
    def script(request):
        step, is_done = divmod(request.turn - 1, 2)
        return "Done." if is_done else calls(("bash", {"command": lines[step]}))

    toml = f'multi_step_reward_strategy = "{more or "mean"}"\n{CLOSED}{IN_STEPS}'
    model.script, taskset = script, Harbor(path=write_task(tmp_path, toml, STEPS))
    agent = model.agent(harness="bash", runtime="bubblewrap", max_turns=limit)
    trace = pool.submit(taskset, *taskset.load(), agent).result(240)
    assert (trace.error, trace.reward) == (None, pytest.approx(reward))
    prompts = [m["content"] for m in trace.messages if m["role"] == "user"]
    assert prompts == ["Say one.", "Say two.", "Say three."][:asked]


@heavy
def test_validate_solves_each_step(podman, tmp_path):
    write_task(tmp_path / "steps", CLOSED + IN_STEPS, STEPS)
    files = {"environment/Dockerfile": DOCKERFILE, "tests/test.sh": ASK_SERVER}
    write_task(tmp_path / "server", CLOSED, files | {"solution/solve.sh": f"{SERVE} &"})
    done = rollpool("validate", f"harbor:{tmp_path}", "--runtime", "docker", env=podman)
    assert done.returncode == 0 and "no solution" not in done.stdout, done.stdout + done.stderr
