"""Compaction, with a model that counts a token for each byte and has a window."""

import os
import re
import runpy
import signal
from pathlib import Path

import pytest

import rollpool as rp
from support.fence import catch_up
from support.model import calls, prompt_ids, refusal, reply_ids, with_tokens
from support.processes import rollpool, wait_until
from support.quiz import Question, play

EXAMPLE = Path(__file__).parents[3] / "examples/agents/ledger.py"
LEDGERS = runpy.run_path(EXAMPLE, run_name="__main__")["Ledgers"](size=2, pages=12)
AUDIT = next(LEDGERS.load())
WINDOW = 4096


def wants_summary(request):
    return "Write that summary now" in str(request.messages[-1]["content"])


def auditor(request, window=WINDOW):
    """It knows only what its context holds."""
    if len(ids := prompt_ids(request.messages)) > window:
        return refusal(400, f"This model's maximum context length is {window} tokens.")
    who = re.search(r"did (\w+) pay", request.prompt)[1]
    text = "\n".join(m["content"] or "" for m in request.messages if m["role"] != "assistant")
    total = sum(map(int, re.findall(rf"(?:{who} paid|So far:) (\d+)", text)))
    if wants_summary(request):
        said = {"content": f"<think>So far: 1000?</think>So far: {total}"}
    elif "ends here" in text:
        said = {"content": f"<answer>{total}</answer>"}
    else:
        reply = calls(("next_page", {}))
        return with_tokens(reply, ids, reply_ids(reply["choices"][0]["message"]))
    if wants_summary(request) and "ends here" in text:
        said["content"] += ". It ends here."
    return with_tokens(said["content"], ids, reply_ids(said))


def summaries(trace):
    return [n for n, call in enumerate(trace.calls) if "a summary for compaction" in call.notes]


@pytest.fixture
def agent(model):
    model.script = auditor
    return model.agent(compact_within=WINDOW, tokens=True)


def test_the_example_needs_it(pool, agent):
    without = play(pool, agent.model_copy(update={"compact_within": None}), AUDIT, LEDGERS)
    assert (without.stop_reason, without.reward) == ("context", 0)
    trace = play(pool, agent, AUDIT, LEDGERS)
    assert (trace.stop_reason, trace.reward) == ("completed", 1)
    assert "So far" in trace.messages[0]["content"] and "think" not in trace.messages[0]["content"]


def test_every_call_is_trained_on_once_with_the_prompt_that_it_saw(pool, model, agent):
    trace = play(pool, agent, AUDIT, LEDGERS)
    samples = trace.samples()
    # The first summary leaves out a page that had no room. The second continues its context.
    assert summaries(trace) == [6, 11]
    assert [sample.calls[-1].index for sample in samples] == [5, 6, 11, len(trace.calls) - 1]
    spans = [(sample, call) for sample in samples for call in sample.calls]
    for (sample, call), request in zip(spans, model.requests, strict=True):
        sampled = auditor(request)["choices"][0]["token_ids"]
        assert sample.token_ids[: call.end] == prompt_ids(request.messages) + sampled
        assert sample.loss_mask[call.start : call.end] == [1] * len(sampled)
        assert request.body.get("max_tokens") == (WINDOW // 8 if wants_summary(request) else None)
    assert sum(sample.loss_tokens for sample in samples) == trace.usage.completion_tokens


def test_an_episode_counts_once_in_its_group(pool, model, agent):
    def every_other_gives_up(request):
        order = list(dict.fromkeys(each.rollout for each in model.requests))
        return "I give up." if order.index(request.rollout) % 2 else auditor(request)

    model.script = every_other_gives_up
    batches = pool.batches(LEDGERS.select(take=1), agent, groups=1, group_size=2, max_staleness=0)
    samples = next(batches).samples()
    batches.close()
    won = [sample.advantage for sample in samples if sample.reward]
    [lost] = [sample.advantage for sample in samples if not sample.reward]
    assert len(won) > 2 and set(won) == {-lost} and lost < 0


def test_results_too_long_to_summarise_are_carried_over_whole(pool, model, agent):
    long_page = "Nobody came.\n" * 130 + AUDIT.pages[4]
    task = AUDIT.model_copy(update={"pages": [*AUDIT.pages[:4], long_page, *AUDIT.pages[5:]]})
    trace = play(pool, agent, task, LEDGERS)
    assert trace.reward == 1
    after = model.requests[summaries(trace)[0] + 1].messages
    assert [message["role"] for message in after] == ["user", "assistant", "tool"]
    assert after[-1]["content"] == long_page
    assert sum(sample.loss_tokens for sample in trace.samples()) == trace.usage.completion_tokens


def test_a_summary_is_never_taken_for_the_answer(pool, model, agent):
    first = summaries(play(pool, agent, AUDIT, LEDGERS))[0]
    model.script = lambda r: f"<answer>{AUDIT.answer}</answer>" if wants_summary(r) else auditor(r)
    trace = play(pool, agent.model_copy(update={"max_turns": first + 1}), AUDIT, LEDGERS)
    assert (trace.stop_reason, trace.reward, summaries(trace)) == ("max_turns", 0, [first])
    assert trace.messages[-1]["role"] == "tool"


class Chat(Question):
    async def play(self, episode: rp.Episode):
        for turn in range(6):
            assert await episode.ask(f"{turn}" * 400) == f"heard {turn}"


def test_a_conversation_keeps_its_newest_message_and_roles_take_turns(pool, model):
    model.script = lambda r: (
        "Notes." if wants_summary(r) else f"heard {r.messages[-1]['content'][0]}"
    )
    trace = play(pool, model.agent(compact_within=2000, tokens=True), Chat())
    assert trace.error is None and summaries(trace)
    for request in model.requests:
        roles = [message["role"] for message in request.messages]
        assert roles == ["user", "assistant"] * (len(roles) // 2) + ["user"]


def test_an_opening_that_fills_the_context_is_not_summarised_over_and_over(pool, model, agent):
    model.script = lambda request: auditor(request, window=10**6)
    task = AUDIT.model_copy(update={"prompt": "." * 3500 + AUDIT.prompt, "pages": ["", "", ""]})
    assert summaries(play(pool, agent, task, LEDGERS)) == []


def test_a_fork_goes_on_after_a_summary(pool, model, agent):
    parent = play(pool, agent, AUDIT, LEDGERS)
    for at in range(first := summaries(parent)[0], first + 3):
        model.requests.clear()
        [fork] = pool.fork(LEDGERS, parent, agent, at=at, rollouts=1)
        assert (fork.error, fork.messages) == (None, parent.messages)
        assert len(model.requests) == len(parent.calls) - at


def test_another_harness_is_refused(model):
    with pytest.raises(ValueError, match="compact_within is for the harnesses"):
        model.agent(harness="codex", compact_within=WINDOW)


@pytest.mark.slow
@pytest.mark.parametrize("calls_after", [0, 1, 2])
def test_nothing_is_sampled_twice_after_a_killed_worker(pool, model, agent, calls_after):
    whole, gate = play(pool, agent, AUDIT, LEDGERS), model.gate()
    held_at = summaries(whole)[1] + calls_after
    expected = [request.messages for request in model.requests]
    model.requests.clear()

    async def held(request):
        if len(model.requests) == held_at + 1:
            await gate.wait()
        return auditor(request)

    model.script = held
    with rp.Pool(workers=1) as own:
        future = own.submit(LEDGERS, AUDIT, agent)
        wait_until(lambda: gate.waiting, "the held call")
        catch_up(own)
        os.kill(own.status()["workers"][0]["pid"], signal.SIGKILL)
        trace = future.result(90)
    assert (trace.reward, trace.attempts, trace.recovery.replayed_calls) == (1, 2, held_at)
    assert [r.messages for r in model.requests if not r.dropped] == expected
    assert [s.token_ids for s in trace.samples()] == [s.token_ids for s in whole.samples()]


@pytest.mark.slow
def test_a_run_is_stored_and_rescored(model, tmp_path):
    model.script = auditor
    done = rollpool(
        *(
            "run",
            f"{EXAMPLE}:Ledgers",
            "-n",
            1,
            "--workers",
            1,
            "--tokens",
            "--out",
            tmp_path / "a",
        ),
        *("--model", "m", "--base-url", model.url, "--agent", f"compact_within={WINDOW}"),
    )
    assert done.returncode == 0, done.stderr
    asked = len(model.requests)
    done = rollpool("rescore", tmp_path / "a", "--out", tmp_path / "b")
    assert done.returncode == 0, done.stderr
    [trace] = rp.read_traces(tmp_path / "b/traces.jsonl")
    assert (trace.reward, len(model.requests)) == (1, asked)
    assert summaries(trace) and "replayed" in done.stdout + done.stderr
