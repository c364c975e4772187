"""The outside agent of the `program` workload. It reaches its model by HTTP and its tools by MCP.

It uses only the standard library, so that its own start hides little of what its host costs.
"""

import http.client
import itertools
import json
import os
from typing import Any
from urllib.parse import urlsplit


class Endpoint:
    def __init__(self, url: str, headers: dict[str, str]) -> None:
        parts = urlsplit(url)
        self._connection = http.client.HTTPConnection(parts.netloc)
        self._path = f"{parts.path}?{parts.query}".rstrip("?")
        self.headers = headers | {"Content-Type": "application/json"}

    def post(self, **body: object) -> Any:
        self._connection.request("POST", self._path, json.dumps(body).encode(), self.headers)
        response = self._connection.getresponse()
        data = response.read()
        if response.status >= 300:
            raise RuntimeError(f"status {response.status}: {data!r}")
        if session := response.getheader("Mcp-Session-Id"):
            self.headers["Mcp-Session-Id"] = session
        return json.loads(data or b"{}")


def main() -> None:
    with open(os.environ["ROLLPOOL_MCP_CONFIG"]) as file:
        [server] = json.load(file)["mcpServers"].values()
    with open(os.environ["ROLLPOOL_PROMPT_FILE"]) as file:
        messages = [{"role": "user", "content": file.read()}]
    key = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    model = Endpoint(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", key)
    accept = {"Accept": "application/json, text/event-stream"}
    mcp, ids = Endpoint(server["url"], server.get("headers", {}) | accept), itertools.count()

    def ask(method: str, **params: object) -> Any:
        return mcp.post(jsonrpc="2.0", id=next(ids), method=method, params=params)["result"]

    me = {"name": "bench", "version": "1"}
    agreed = ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=me)
    mcp.headers["MCP-Protocol-Version"] = agreed["protocolVersion"]
    mcp.post(jsonrpc="2.0", method="notifications/initialized")
    tools = [
        {"type": "function", "function": {"name": tool["name"], "parameters": tool["inputSchema"]}}
        for tool in ask("tools/list")["tools"]
    ]
    while True:
        reply = model.post(model="mock", messages=messages, tools=tools)["choices"][0]["message"]
        messages.append(reply)
        if not reply.get("tool_calls"):
            return
        for call in reply["tool_calls"]:
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            text = ask("tools/call", name=name, arguments=arguments)["content"][0]["text"]
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": text})


if __name__ == "__main__":
    main()
