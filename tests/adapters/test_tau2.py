"""The same scripted conversations, through tau2-bench's own runner and through a pool."""

import asyncio
import json
import os
import subprocess
from pathlib import Path

import pytest
from environments_kit import kill_worker_at_turn, python_of

import rollpool as rp
from rollpool.adapters.tau2 import Tau2
from rollpool_worker.usercode.signatures import chat_schema
from support.model import calls, completion

pytestmark = pytest.mark.heavy

MAX_STEPS, MAX_ERRORS = 30, 3
BY_ITSELF = f"""
import json, sys
from tau2.run import get_tasks, run_task
domain, id, url, *ways = sys.argv[1:]
[task], server = get_tasks(domain, task_ids=[id]), dict(api_base=url, api_key="none")
runs = [
    run_task(domain, task, "llm_agent", "user_simulator", f"openai/{{way}}", server, "openai/user",
             server, max_steps={MAX_STEPS}, max_errors={MAX_ERRORS})
    for way in ways
]
print(json.dumps([run.reward_info.reward for run in runs]))
"""


def conversations(domain):
    """A task with something to change and something to say, and the agent's replies in each way."""
    root = Path(python_of("tau2")).parents[1]
    [file] = root.glob(f"lib/*/site-packages/tau2/data/tau2/domains/{domain}/tasks.json")
    for task in json.loads(file.read_text()):
        wanted = task["evaluation_criteria"]
        actions = [(action["name"], action["arguments"]) for action in wanted["actions"]]
        if wanted["communicate_info"] and 1 < len(actions) < 9 and "get" not in actions[-1][0]:
            break
    right, news = [calls(action) for action in actions], " ".join(wanted["communicate_info"])
    aside = calls(*actions)
    aside["choices"][0]["message"]["content"] = news
    failing = [calls(("get_user_details", {"user_id": "nobody"})), calls(("no_such_tool", {}))]

    def padded(steps):  # With the user's two messages and the last reply, it takes this many.
        sums = [calls(("calculate", {"expression": "1 + 1"}))] * ((steps - 3) // 2 - len(right))
        return [*sums, *right, f"{news} Bye."]

    return task["id"], {
        "right": (1, ["Let me see.", *right, f"{news} Bye."]),
        "all-at-once": (1, [aside, "Bye."]),
        "silent": (0, [*right, "Bye."]),
        "undone": (0, [*right[:-1], f"{news} Bye."]),
        "two-errors": (1, [*failing, *right, f"{news} Bye."]),
        "three-errors": (0, [*failing, failing[0], *right, f"{news} Bye."]),
        "just-in-time": (1, padded(MAX_STEPS - 1)),
        "too-late": (0, ["Let me see.", *padded(MAX_STEPS - 1)]),
    }


def script_for(ways):
    def script(request):
        if (way := request.body["model"]) == "user":
            reply = "###STOP###" if "Bye." in request.messages[-1]["content"] else "Help me."
        else:
            reply = ways[way][1][request.turn - 2]  # The greeting is its first turn.
        return (completion(reply) if isinstance(reply, str) else reply) | {"model": way}

    return script


def prompts(model):
    def plain(message):
        made = [call["function"] for call in message.get("tool_calls") or ()]
        text = message.get("content") or ""
        return message["role"], "Error" if "no_such_tool" in text else text, made

    def tools(request):
        offered = [tool["function"] for tool in request.body.get("tools") or ()]
        return [chat_schema(**tool) for tool in offered]  # The pool writes out each `$ref`.

    seen = [(list(map(plain, request.messages)), tools(request)) for request in model.requests]
    model.requests.clear()
    return seen


def task_of(domain, id, model):
    limits = {"max_steps": MAX_STEPS, "max_errors": MAX_ERRORS}
    taskset = Tau2(
        domain=domain, user=model.agent(model="user"), python=python_of("tau2"), **limits
    )

    async def load():
        return {task.id: task async for task in taskset.load()}

    tasks = asyncio.run(load())
    assert len(tasks) == {"airline": 50, "retail": 114}[domain]
    return taskset, tasks[id]


@pytest.mark.parametrize("domain", ["airline", "retail"])
def test_prompts_and_rewards_equal_those_of_its_own_runner(model, domain):
    id, ways = conversations(domain)
    ways = ways if domain == "retail" else dict(list(ways.items())[:4])  # Its database is slow.
    model.script = script_for(ways)
    command = [python_of("tau2"), "-c", BY_ITSELF, domain, id, model.url, *ways]
    env = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LOGURU_LEVEL": "CRITICAL"}
    own = json.loads(subprocess.check_output(command, env=env, timeout=240).splitlines()[-1])
    own_prompts, (taskset, task) = prompts(model), task_of(domain, id, model)
    with rp.Pool(workers=1) as pool:
        traces = [pool.submit(taskset, task, model.agent(model=way)).result(200) for way in ways]
        assert [trace.reward for trace in traces] == own == [reward for reward, _ in ways.values()]
        # After the last step, the pool still lets the user answer.
        for ours, theirs in zip(prompts(model)[: len(own_prompts)], own_prompts, strict=True):
            assert ours == theirs
        assert traces[2].metrics == {"db": 1, "communicate": 0}
        if domain == "retail":
            agent = model.agent(model="right")
            again = kill_worker_at_turn(pool, model, 6, lambda: pool.submit(taskset, task, agent))
            assert (again.attempts, again.reward, again.messages) == (2, 1, traces[0].messages)
            assert len(model.requests) == len(again.calls) + len(again.seats["user"].calls) + 1
