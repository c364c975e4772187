"""The taskset and the harness that verifiers 0.4.0 loads by this module's name.

Its own harnesses start a Python process for each rollout, at over a second of CPU. This one stays
in the process unless the workload calls for a program, which is far cheaper. Either way, calls pass
through its interception server and tools through its MCP server, as they must.

verifiers runs this file to serve the toolset.
"""

import json
from functools import cache
from typing import Any

import verifiers.v1 as vf

import bare
from workloads import PROGRAM, score, stored_value

__all__ = ["Agent", "Questions"]

session = cache(bare.new_session)  # A harness lives for one rollout only.


class Store(vf.Toolset[vf.SharedToolsetConfig]):
    @vf.tool
    async def lookup(self, key: str) -> str:
        """Fetch the value of a key."""
        return stored_value(key, 0)


class Row(vf.TaskData):
    answer: str
    outside: bool


class Question(vf.Task[Row]):
    @vf.reward
    async def correct(self, trace: vf.Trace) -> float:
        said = ({"role": m.role, "content": m.content} for m in trace.branches[-1].messages)
        return score(said, self.data.answer, 0)


class Settings(vf.TasksetConfig):
    tools: bool = False


class Questions(vf.Taskset[Question, Settings]):
    def load(self) -> list[Question]:
        return []

    @classmethod
    def toolsets(cls, config: Settings) -> list[vf.Toolset]:
        return [Store(vf.SharedToolsetConfig())] if config.tools else []


class Agent(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = NEEDS_CONTAINER = False
    SUPPORTS_MCP = True

    async def launch(
        self,
        ctx: Any,
        trace: vf.Trace,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Row,
    ) -> vf.ProgramResult:
        if data.outside:
            return await _run_program(runtime, endpoint, secret, mcp_urls, data.prompt)

        async def complete(request: bare.Json) -> Any:
            url = f"{endpoint}/chat/completions"
            return await bare.post(session(), url, request, Authorization=f"Bearer {secret}")

        async def lookup(key: str) -> Any:
            [url] = mcp_urls.values()
            call = {"name": "lookup", "arguments": {"key": key}}
            request = {"jsonrpc": "2.0", "id": key, "method": "tools/call", "params": call}
            accept = "application/json, text/event-stream"
            reply = await bare.post(session(), url, request, Accept=accept)
            return reply["result"]["content"][0]["text"]

        offer = {"tools": [bare.LOOKUP]} if mcp_urls else {}
        await bare.converse(complete, lookup, data.prompt, offer)
        return vf.ProgramResult(0, "", "")


async def _run_program(
    runtime: Any, endpoint: str, secret: str, mcp_urls: dict[str, str], prompt: str
) -> vf.ProgramResult:
    config = {"mcpServers": {name: {"url": url} for name, url in mcp_urls.items()}}
    await runtime.write("mcp.json", json.dumps(config).encode())
    await runtime.write("prompt.txt", prompt.encode())
    variables = {
        "OPENAI_BASE_URL": endpoint,
        "OPENAI_API_KEY": secret,
        "ROLLPOOL_MCP_CONFIG": "mcp.json",
        "ROLLPOOL_PROMPT_FILE": "prompt.txt",
    }
    return await runtime.run_program(PROGRAM, variables)


if __name__ == "__main__":
    Store.run()
