"""The floor: the same model calls, tool calls and reward on bare aiohttp, with no framework."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

import meter
from workloads import ANSWER, score, stored_value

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


@asynccontextmanager
async def system(setup: meter.Setup) -> AsyncIterator[meter.Rollout]:
    url = f"{setup.base_url}/chat/completions"
    offer = {"tools": [LOOKUP]} if setup.tools else {}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def rollout(prompt: str) -> float:
            messages: list[dict[str, Any]] = [{"role": "user", "content": prompt}]
            request = {"model": "mock", "messages": messages, **offer}
            while True:
                async with session.post(url, json=request, raise_for_status=True) as response:
                    reply = (await response.json())["choices"][0]["message"]
                messages.append(reply)
                if not reply.get("tool_calls"):
                    return score(messages, ANSWER)
                for call in reply["tool_calls"]:
                    value = stored_value(**json.loads(call["function"]["arguments"]))
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": value})

        yield rollout


if __name__ == "__main__":
    meter.main(system)
