"""`Task.prepare`: it runs once for a node, and every sandbox starts from its frozen files."""

import asyncio
import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

import rollpool as rp
from rollpool_worker.foreground.worker import Foreground
from rollpool_worker.runtimes.node_cache import cached
from rollpool_worker.runtimes.node_files import SandboxNode
from support.containers import IMAGE
from support.holding import hold
from support.processes import wait_until
from support.quiz import Question, play
from support.sandboxes import Sleeper, Workshop, in_turn, results, sh

pytestmark = pytest.mark.slow


class Prepared(Question):
    log: str  # A file of the test's, with a line for each run of `prepare`.
    repo: str = "first"
    line: str = "true"

    @rp.depends_on("log", "repo", "line")
    async def prepare(self, runtime: rp.Runtime):
        with open(self.log, "a") as log:
            print(self.repo, os.getpid(), file=log)
        await runtime.write("src/name", self.repo)
        await runtime.write("src/gone", "")
        await runtime.run(["bash", "-c", self.line], check=True)

    async def setup(self, runtime: rp.Runtime):
        await runtime.run(["sh", "-c", "echo ' set up' >>src/name"], check=True)

    async def finalize(self, runtime: rp.Runtime, trace: rp.Trace):
        fresh = await runtime.fresh()
        trace.fields["fresh"] = (await fresh.run(["cat", "src/name", "src/gone"])).stdout


class Repos(Workshop):
    log: str

    def load(self):
        return [Prepared(log=self.log, repo=f"repo{number}") for number in range(self.size)]


class Log:
    def __init__(self, path):
        self.path = str(path)
        path.touch()

    def lines(self):
        return [line.split() for line in Path(self.path).read_text().splitlines()]

    def repos(self):
        return sorted(repo for repo, _ in self.lines())


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "log")


def test_tasks_share_one_run_of_prepare_and_each_rollout_has_its_own_copy(anywhere, model, log):
    model.script, sleeper = in_turn(sh("cat src/name && rm src/gone && echo >src/name")), Sleeper()
    tasks = [
        Prepared(prompt=f"question {number}", log=log.path, repo=repo, line=sleeper.daemon)
        for number, repo in enumerate(["first", "second"] * 2)
    ]
    agent = model.agent(**anywhere())
    futures = [anywhere.pool.submit(Workshop(), task, agent) for task in tasks]
    for task, future in zip(tasks, futures, strict=True):
        trace = future.result(120)
        [seen] = results(trace)
        assert (seen["exit_code"], seen["stdout"]) == (0, f"{task.repo} set up\n")
        assert trace.fields["fresh"] == task.repo
    assert log.repos() == ["first", "second"]
    assert not sleeper.processes()


def test_a_snapshot_has_what_was_changed_outside_the_working_folder(isolating, model, log):
    model.script = in_turn(sh("cat /tmp/made ~/kept /made; ls /etc/debian_version 2>/dev/null"))
    line = "echo 1 >/tmp/made; echo 2 >~/kept; echo 3 >/made; rm -f /etc/debian_version"
    trace = play(
        isolating.pool, model.agent(**isolating()), Prepared(log=log.path, line=line), Workshop()
    )
    assert results(trace)[0]["stdout"] == "1\n2\n3\n"


@pytest.mark.heavy
def test_a_snapshots_image_goes_with_its_node(podman, model, log, monkeypatch):
    def snapshots():
        return subprocess.getoutput("podman images").count("rollpool-snapshot")

    for name, value in podman.items():
        monkeypatch.setenv(name, value)
    agent, before = model.agent(runtime="docker", sandbox=rp.Sandbox(image=IMAGE)), snapshots()
    with rp.Pool(workers=1) as pool:
        assert play(pool, agent, Prepared(log=log.path)).reward == 1
        assert snapshots() == before + 1
    assert snapshots() == before


@pytest.mark.heavy
def test_a_snapshot_is_made_again_if_its_image_is_pruned_or_its_base_replaced(
    podman, model, log, monkeypatch
):
    def engine(*words):
        return subprocess.check_output(["podman", *words], text=True).split()

    def snapshots():
        return set(engine("images", "--format={{.Repository}}:{{.Tag}}", "rollpool-snapshot"))

    for name, value in podman.items():
        monkeypatch.setenv(name, value)
    base = f"localhost/moving-{os.getpid()}"
    engine("tag", IMAGE, base)
    before = snapshots()
    agent = model.agent(runtime="docker", sandbox=rp.Sandbox(image=base))
    try:
        with rp.Pool(workers=1) as pool:
            for runs in 1, 2:
                assert play(pool, agent, Prepared(log=log.path)).fields["fresh"] == "first"
                assert len(log.lines()) == runs
                engine("rmi", *snapshots() - before)
            assert play(pool, agent, Prepared(log=log.path)).reward == 1
            [container] = engine("create", IMAGE, "true")
            engine("commit", "--quiet", container, base)
            engine("rm", container)
            assert play(pool, agent, Prepared(log=log.path)).reward == 1
            assert len(log.lines()) == 4
    finally:
        engine("rmi", base)


@pytest.mark.parametrize("line", ['echo "cat $PWD/src/name" >tool', 'ln -s "$PWD/real" tool'])
def test_files_that_name_their_own_folder_work_as_a_venvs_must(anywhere, model, log, line):
    model.script = in_turn(sh("sh tool"))
    task = Prepared(log=log.path, line=f"echo cat src/name >real; {line}")
    trace = play(anywhere.pool, model.agent(**anywhere()), task, Workshop())
    assert results(trace)[0]["stdout"] == "first set up\n"


async def test_two_foreground_workers_give_their_images_different_names():
    async with Foreground.open() as one, Foreground.open() as other:
        names = {each._services.sandbox_node.new_folder_name().name for each in (one, other)}
    assert len(names) == 2


class Paired(Prepared):
    async def play(self, episode: rp.Episode):
        await episode.ask()
        await episode.seat("other", own_runtime=True).ask("Look.")


class Pairs(Workshop):
    other: rp.Agent


def test_a_seat_with_its_own_runtime_starts_from_the_snapshot_on_a_full_node(
    model, log, monkeypatch
):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "500")
    model.script = in_turn(("bash", {"command": "cat src/name src/gone && rm src/gone"}))
    agent = model.agent(harness="bash")
    task = Paired(log=log.path, sandbox=rp.Sandbox(cpus=1, memory_bytes=300 << 20))
    with rp.Pool(workers=1) as pool:
        futures = [pool.submit(Pairs(other=agent), task, agent) for _ in range(3)]
        seen = [results(future.result(60).seats["other"]) for future in futures]
    assert (seen, log.repos()) == ([["first"]] * 3, ["first"])


def test_the_network_can_be_open_for_prepare_alone(isolating, model, log):
    with socket.create_server(("127.0.0.1", 0)) as server:
        line = f"exec 3<>/dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        model.script, task = in_turn(sh(line)), Prepared(log=log.path, line=line)
        closed = play(isolating.pool, model.agent(**isolating()), task, Workshop())
        agent = model.agent(**isolating(prepare_network="open"))
        trace = play(isolating.pool, agent, task, Workshop())
    assert closed.error.kind == "task"
    assert "refused" in results(trace)[0]["stderr"]


class Careless(Prepared):
    @rp.depends_on("repo")
    def prepare(self, runtime: rp.Runtime):
        runtime.write("answer", self.answer)


class Derived(Prepared):
    _secret: str = ""

    def model_post_init(self, _):
        self._secret = self.answer

    @rp.depends_on("repo")
    def prepare(self, runtime: rp.Runtime):
        runtime.write("answer", self._secret)


class Misspelt(Prepared):
    @rp.depends_on("rpeo")
    async def prepare(self, runtime: rp.Runtime): ...


class HasAHelper(Question):
    def prepare(self, text):
        raise AssertionError("it is no hook")


def test_prepare_cannot_read_a_field_that_its_snapshot_is_not_keyed_by(pool, model, log):
    error = play(pool, model.agent(), Careless(log=log.path)).error
    assert error.message == "prepare reads the field 'answer'. Name it in @rp.depends_on."
    assert "hides private" in play(pool, model.agent(), Derived(log=log.path)).error.message
    with pytest.raises(rp.UsageError, match="depends on 'rpeo', which is no field"):
        play(pool, model.agent(), Misspelt(log=log.path))
    assert play(pool, model.agent(), HasAHelper()).reward == 1


def test_a_snapshot_is_not_used_for_other_code(pool, model, log):
    def version(text):
        class Edited(Prepared):
            async def prepare(self, runtime: rp.Runtime):
                await runtime.write("src/name", text)

        return play(pool, model.agent(), Edited(log=log.path)).fields["fresh"]

    assert [version("old"), version("new")] == ["old", "new"]


def test_a_failure_is_the_tasks_error_and_is_not_kept(pool, model, log, tmp_path):
    task = Prepared(log=log.path, line=f"cat {tmp_path}/mended")
    futures = [pool.submit(Workshop(), task, model.agent()) for _ in range(4)]
    for error in (future.result(60).error for future in futures):
        assert error.kind == "task" and "mended: No such file" in error.message
    (tmp_path / "mended").touch()
    assert play(pool, model.agent(), task, Workshop()).reward == 1


def test_a_snapshot_outlives_its_worker_and_half_of_one_does_not(model, cluster, log, tmp_path):
    gate = hold(model)
    line = f"echo x >>src/name; until test -e {tmp_path}/go; do sleep 0.02; done"
    cluster.broker()
    cluster.node()
    with rp.Pool.connect(cluster.address) as pool:
        future = pool.submit(Workshop(), Prepared(log=log.path, line=line), model.agent())
        os.kill(int(wait_until(log.lines)[0][1]), signal.SIGKILL)
        wait_until(lambda: len(log.lines()) == 2)
        (tmp_path / "go").touch()
        wait_until(lambda: gate.waiting)
        os.kill(int(log.lines()[1][1]), signal.SIGKILL)
        gate.open()
        trace = future.result(60)
    assert (trace.attempts, trace.fields["fresh"], len(log.lines())) == (3, "firstx\n", 2)


def test_a_tasks_rollouts_go_to_the_node_that_has_it(model, cluster, log):
    cluster.broker()
    cluster.node()
    cluster.node()
    cluster.workers(2)
    with rp.Pool.connect(cluster.address) as pool:
        for _ in range(4):
            task = Prepared(log=log.path, line="sleep 1")
            assert play(pool, model.agent(), task, Workshop()).reward == 1
    assert log.repos() == ["first"]


def test_the_next_groups_are_prepared_while_the_trainer_steps(model, log):
    settings = {"groups": 2, "group_size": 2, "max_staleness": 0, "keep": None, "shuffle": False}
    with rp.Pool(workers=1) as pool:
        batches = pool.batches(Repos(log=log.path, size=6), model.agent(), **settings)
        next(batches)
        wait_until(lambda: len(log.lines()) == 4, "the second batch's tasks")
        status = pool.status()
        assert len(model.requests) == status["finished"] == 4
        assert status["queued"] == status["in_flight"] == 0
        with pool.updating(version=1):
            pass
        assert {trace.task["repo"] for trace in next(batches).traces} == {"repo2", "repo3"}
        batches.close()
    assert log.repos()[:4] == ["repo0", "repo1", "repo2", "repo3"]
    assert len(set(log.repos())) == len(log.repos())


def test_preparations_do_not_pile_up_while_the_nodes_have_no_room(model, log, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "500")
    agent = model.agent(sandbox=rp.Sandbox(memory_bytes=300 << 20))
    settings = {"groups": 1, "group_size": 2, "max_staleness": 20, "keep": None, "shuffle": False}
    with rp.Pool(workers=1) as pool:
        list(pool.run(repos := Repos(log=log.path, size=12), agent))  # As an earlier epoch has.
        batches = pool.batches(repos, agent, **settings)
        played = {next(batches).traces[0].task["repo"] for _ in range(3)}
        steps = list(batches._current._stream._preparations.values())
        batches.close()
    assert not played & {json.loads(step.task.row)["repo"] for step in steps}


async def test_the_cache_drops_what_was_used_longest_ago_and_never_what_is_in_use(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("ROLLPOOL_CACHE_SIZE", "350kB")
    one, other, made = SandboxNode(tmp_path, "one"), SandboxNode(tmp_path, "other"), []

    async def use(node, key):
        async def make(into):
            made.append(key)
            await asyncio.sleep(0)
            return 100_000

        async with cached(node, key, make) as entry:
            os.utime(entry, (len(made), len(made)))

    await asyncio.gather(use(one, "held"), use(other, "held"))
    async with cached(one, "held", None) as held:
        os.utime(held, (0, 0))
        for key in "abcd":
            await use(other, key)
    assert made == ["held", *"abcd"]
    assert sorted(path.name for path in held.parent.iterdir()) == ["c", "d", "held"]
