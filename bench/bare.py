"""An episode on bare aiohttp, with msgspec for JSON: the least that plays it."""

from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
from msgspec.json import decode, encode

from system import Job
from workloads import score, stored_value

Json = dict[str, Any]

LOOKUP = {
    "type": "function",
    "function": {
        "name": "lookup",
        "description": "Fetch the value of a key.",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string"}},
            "required": ["key"],
        },
    },
}


def new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Content-Type": "application/json"},
        raise_for_status=True,
    )


async def post(session: aiohttp.ClientSession, url: str, body: Json, **headers: str) -> Any:
    async with session.post(url, data=encode(body), headers=headers or None) as response:
        return decode(await response.read())


async def converse(
    complete: Callable[[Json], Awaitable[Json]],
    lookup: Callable[[str], Awaitable[str]],
    prompt: str,
    settings: Json,
) -> list[Json]:
    """Call the model and its tool in turn, and return the conversation."""
    messages: list[Json] = [{"role": "user", "content": prompt}]
    request = {"model": "mock", "messages": messages, **settings}
    while True:
        messages.append(reply := (await complete(request))["choices"][0]["message"])
        if not reply.get("tool_calls"):
            return messages
        for call in reply["tool_calls"]:
            value = await lookup(decode(call["function"]["arguments"])["key"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": value})


class Player:
    """Make it on the event loop that it will use."""

    def __init__(self, job: Job) -> None:
        self.session = new_session()
        self._job, self._url = job, f"{job.base_url}/chat/completions"
        self._settings: Json = {"tools": [LOOKUP]} if job.workload.turns > 1 else {}
        if job.workload.tokens:
            self._settings |= {"return_token_ids": True, "logprobs": True}

    async def play(self, prompt: str) -> tuple[float, list[Json]]:
        messages = await converse(self._complete, self._lookup, prompt, self._settings)
        return score(messages, self._job.answer, self._job.workload.result_bytes), messages

    async def _complete(self, request: Json) -> Json:
        completion: Json = await post(self.session, self._url, request)
        if self._job.workload.tokens and (
            len(completion["prompt_token_ids"]) != completion["usage"]["prompt_tokens"]
        ):
            raise RuntimeError("a reply lacks some of its prompt's token ids")
        return completion

    async def _lookup(self, key: str) -> str:
        return stored_value(key, self._job.workload.result_bytes)
