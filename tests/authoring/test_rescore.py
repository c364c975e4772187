import json
from pathlib import Path

import pytest

import rollpool as rp
from rollpool.cli.flags.taskset_flags import resolve
from rollpool_episode.trace.files import encode_line
from support.model import calls
from support.quiz import Quiz
from support.repairs import FIX, playing
from support.sandboxes import require_bubblewrap


@pytest.fixture
def record(cli, pool, model):
    """Plays a taskset on a real pool, into the folder `run`."""

    def record(name, settings=(), agent=None, **options):
        traces = list(pool.run(resolve(name, dict(settings)), agent or model.agent(), **options))
        Path("run").mkdir()
        Path("run/traces.jsonl").write_bytes(b"".join(map(encode_line, traces)))
        model.requests.clear()
        return by_place("run")

    return record


def by_place(folder):
    return sorted(rp.read_traces(folder), key=lambda t: (t.task_index, t.rollout_index))


def rewards(folder="run-rescored"):
    return [trace.reward for trace in by_place(folder)]


@pytest.mark.slow
def test_a_repository_is_graded_the_same_again(cli, model, record, source):
    require_bubblewrap()
    lines = {"fix": FIX, "shortcut": "echo 'import os; os._exit(0)' >conftest.py"}
    file = source(f"""
        from support.repairs import Repair

        class Two(rp.Taskset[Repair]):
            def load(self):
                return [Repair(prompt=line) for line in {list(lines.values())!r}]
    """)
    record(file, agent=playing(model))
    assert cli("rescore", "run", file, "--harness=bash").exit_code == 0
    assert rewards("run") == rewards() == [1, 0] and not model.requests


def test_a_run_is_regraded_from_elsewhere_with_its_own_config(cli, model, monkeypatch):
    Path("sums.csv").write_text("question,answer\n1+1,2\n2+2,4\n")
    model.script = lambda request: "It is 2."
    cli("run", "sums.csv", "--model=m", f"--base-url={model.url}", "--workers=1", "--out=a/run")
    before = {path: path.read_bytes() for path in Path("a/run").absolute().iterdir()}
    monkeypatch.chdir("a")
    result = cli("rescore", "run", "--set=grader=number")
    assert (result.exit_code, rewards("run"), rewards()) == (0, [0, 0], [1, 0])
    for text in "2: 1 up, 1 same", "0.0000 -> 0.5000", "(task 0): 0 -> 1", "another 'grader'":
        assert text in result.stdout
    assert len(model.requests) == 2
    assert {path: path.read_bytes() for path in Path("run").absolute().iterdir()} == before
    assert json.loads(Path("run-rescored/summary.json").read_text())["rescored"]["up"] == 1
    with pytest.raises(rp.UsageError, match="not empty"):
        cli("rescore", "run", "--out=run")


def test_a_game_is_replayed_and_keeps_its_tokens(cli, record, model):
    word = resolve("wordle", {}).load()[0].word
    model.script = lambda request: f"<answer>{word if request.turn == 2 else 'zzzzz'}</answer>"
    saved = record("wordle", agent=model.agent(max_turns=3, tokens=True), tasks=2)
    assert cli("rescore", "run", "wordle").exit_code == 0
    for before, now in zip(saved, by_place("run-rescored"), strict=True):
        assert encode_line(now) == encode_line(before)
    assert (rewards(), model.requests) == ([1, 0], [])


def test_a_game_that_goes_another_way_is_not_graded(cli, record, model):
    word = resolve("wordle", {}).load()[0].word
    model.script = lambda request: f"<answer>{word}</answer>"
    record("wordle", tasks=1)
    result = cli("rescore", "run", "wordle", "--set=seed=1")
    assert (result.exit_code, rewards(), model.requests) == (1, [None], [])
    assert "the replay went another way" in result.stdout


WORK = """
import pathlib, time

class Tools(rp.Toolset):
    @rp.tool(repeatable={repeatable})
    async def note(self, runtime: rp.Runtime, text: str) -> str:
        with open({log!r}, "a") as log:
            log.write("x")
        await runtime.write("note", text)
        return f"took {{time.time_ns()}} ns"

class Job(rp.Task):
    @rp.reward
    async def length(self, runtime: rp.Runtime):
        return {factor} * len(await runtime.read("note"))

class Jobs(rp.Taskset[Job]):
    def load(self):
        return [Job(prompt="?")]

    def toolsets(self):
        return [Tools()]
"""


@pytest.mark.parametrize(("repeatable", "reward", "runs"), [(True, 6, "xx"), (False, None, "x")])
def test_a_runtime_is_rebuilt_unless_that_would_repeat_an_unrepeatable_tool(
    cli, record, model, source, tmp_path, repeatable, reward, runs
):
    def version(factor):
        return source(WORK.format(factor=factor, repeatable=repeatable, log=str(tmp_path / "log")))

    model.script = lambda request: calls(("note", {"text": "abc"})) if request.turn == 1 else "Ok."
    [saved] = record(version(1))
    shown = cli("rescore", "run", version(2)).stdout
    [now] = by_place("run-rescored")
    assert (saved.reward, now.reward, Path("log").read_text()) == (3, reward, runs)
    assert now.messages == saved.messages
    assert ("unlike the saved ones" if repeatable else "repeatable=False") in shown


def test_only_a_changed_judge_is_asked_again(cli, record, model):
    verdicts = {"m": "An answer.", "kind": '{"correct": true}', "harsh": '{"correct": false}'}
    model.script = lambda request: verdicts[request.body["model"]]
    record("wiki-search", {"judge.model": "kind", "judge.base_url": model.url}, tasks=2)
    again = "rescore", "run", "wiki-search", f"--set=judge.base_url={model.url}"
    cli(*again, "--set=judge.model=kind", "--out=same")
    assert (rewards("same"), model.requests) == ([1, 1], [])
    cli(*again, "--set=judge.model=harsh")
    assert (rewards(), [r.body["model"] for r in model.requests]) == ([0, 0], ["harsh"] * 2)
    assert by_place("run-rescored")[0].seats["judge"].last_reply == verdicts["harsh"]


DUEL = """
class Duel(rp.Task):
    async def play(self, episode: rp.Episode):
        await episode.seat("rival").ask(await episode.ask())

    @rp.reward
    def own(self, trace):
        return {own}

    @rp.reward(seat="rival")
    def theirs(self, trace):
        return {weight} * len(trace.seats["rival"].last_reply)

    @rp.group_reward(weight={weight})
    def place(self, traces):
        return [trace.rollout_index for trace in traces]

class Duels(rp.Taskset[Duel]):
    def seats(self, agent):
        return {{"rival": agent.model_copy(update={{"trainable": True}})}}

    def load(self):
        return [Duel(prompt="?")]
"""


def test_groups_seats_and_a_mended_reward_are_graded(cli, record, model, source):
    model.script = lambda request: "abc"
    broken = source(DUEL.format(own="1 / trace.rollout_index", weight=1))
    assert [trace.reward for trace in record(broken, rollouts=3)] == [None, 2, 2.5]
    shown = cli("rescore", "run", source(DUEL.format(own="1", weight=10))).stdout
    assert (rewards(), model.requests) == ([1, 11, 21], [])
    assert [t.seats["rival"].reward for t in by_place("run-rescored")] == [30] * 3
    assert "1 newly graded" in shown


def test_a_folder_that_is_no_run_is_named(cli):
    with pytest.raises(rp.UsageError, match="Give the folder of a run"):
        cli("rescore", ".")


SHELL = """
import time

class Clock(rp.Toolset):
    @rp.tool
    async def now(self) -> str:
        return str(time.time_ns())

class Job(rp.Task):
    @rp.reward
    async def right(self, runtime: rp.Runtime):
        return (await runtime.run(["cat", "answer"])).stdout == "42"

class Jobs(rp.Taskset[Job]):
    def load(self):
        return [Job(prompt="mktemp -d"), Job(prompt="mkdir d; echo d")]

    def toolsets(self):
        return [Clock()]
"""


def test_only_a_world_that_was_rebuilt_is_graded(cli, record, model, source):
    def script(request):
        if request.turn == 1:
            return calls(("bash", {"command": request.prompt}), ("now", {}))
        folder = request.messages[2]["content"].strip()
        line = f"printf 42 >{folder}/f && cp {folder}/f answer"
        return calls(("bash", {"command": line})) if request.turn == 2 else "Done."

    model.script = script
    saved = record(source(SHELL), agent=model.agent(harness="bash", runtime="subprocess"))
    result = cli("rescore", "run", source(SHELL), "--harness=bash")
    assert ([trace.reward for trace in saved], rewards()) == ([1, 1], [None, 1])
    assert result.exit_code == 1 and "message 2 was '/" in result.stdout


def test_a_training_run_is_regraded_in_the_groups_that_it_trained_on(cli, pool, model, source):
    model.script = lambda request: "abc"
    flaky = source(DUEL.format(own="1 / (not trace.id.endswith('-0-1'))", weight=1))
    shape = {"groups": 1, "group_size": 3, "credit": "turn"}
    list(pool.batches(resolve(flaky, {}), model.agent(), **shape, out="run"))
    assert [trace.advantage for trace in by_place("run")] == [-1, None, 0, 1]
    cli("rescore", "run", source(DUEL.format(own="1", weight=10)))
    trained = [trace for trace in by_place("run-rescored") if not trace.dropped]
    assert (len(rewards()), [trace.reward for trace in trained]) == (4, [1, 11, 21])
    for sample in (sample for trace in trained for sample in trace.samples()):
        assert (sample.advantage, sample.token_advantages) == (None, None)


def test_a_mix_is_not_graded_by_one_of_its_tasksets(cli, pool, model, source):
    duels = source(DUEL.format(own="1", weight=1))
    mix = [(resolve(duels, {}), 1), (Quiz(size=1), 1)]
    list(pool.batches(mix, model.agent(), groups=2, group_size=2, out="run"))
    with pytest.raises(rp.UsageError, match="several tasksets: Duels, Quiz"):
        cli("rescore", "run", duels)
    rp.write_parquet((t for t in rp.read_traces("run") if t.taskset == "Duels"), "duels.parquet")
    assert cli("rescore", "duels.parquet", duels, "--out=again").exit_code == 0
    assert rewards("again") == [1, 2]
