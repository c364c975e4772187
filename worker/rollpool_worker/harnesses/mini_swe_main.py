# mypy: ignore-errors
"""mini-swe-agent with its own prompts and shell, and beside them the task's tools.

It has no MCP, so that is added here. This file is copied into a runtime, and run by the Python
that mini-swe-agent is installed in.
"""

import json
import os
import sys
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import litellm
from minisweagent.agents.default import DefaultAgent
from minisweagent.config import builtin_config_dir, get_config_from_spec
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models.litellm_model import BASH_TOOL, LitellmModel

SERVER = json.loads(Path(os.environ["ROLLPOOL_MCP_CONFIG"]).read_bytes())["mcpServers"]["rollpool"]


def ask(method, **params):
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()
    headers = {"Content-Type": "application/json", **SERVER["headers"]}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(SERVER["url"], body, headers)) as reply:
        return json.load(reply)


# The prefix keeps a task's own `bash` apart from the agent's.
TOOLS = {f"rollpool_{tool['name']}": tool for tool in ask("tools/list")["result"]["tools"]}


class Model(LitellmModel):
    def _query(self, messages, **options):
        tools = [BASH_TOOL]
        for name, tool in TOOLS.items():
            about = {"description": tool.get("description", ""), "parameters": tool["inputSchema"]}
            tools.append({"type": "function", "function": {"name": name, **about}})
        options = self.config.model_kwargs | options
        return litellm.completion(self.config.model_name, messages, 86_400, tools=tools, **options)

    def _parse_actions(self, response):
        choice, actions = response.choices[0], []
        for call in choice.message.tool_calls or [None]:
            if call and call.function.name in TOOLS:
                actions.append({"tool": call.function.model_dump(), "tool_call_id": call.id})
            else:
                message = SimpleNamespace(tool_calls=call and [call])
                alone = SimpleNamespace(message=message, finish_reason=choice.finish_reason)
                actions += super()._parse_actions(SimpleNamespace(choices=[alone]))
        return actions


class Environment(LocalEnvironment):
    def execute(self, action, *arguments, **options):
        if not (call := action.get("tool")):
            return super().execute(action, *arguments, **options)
        try:
            given = json.loads(call["arguments"] or "{}")
        except ValueError as error:
            return {"output": f"Invalid JSON: {error}", "returncode": 1, "exception_info": ""}
        answer = ask("tools/call", name=TOOLS[call["name"]]["name"], arguments=given)
        if error := answer.get("error"):
            return {"output": error["message"], "returncode": 1, "exception_info": ""}
        parts = [part.get("text", f"[{part['type']}]") for part in answer["result"]["content"]]
        status = int(answer["result"].get("isError", False))
        return {"output": "\n".join(parts), "returncode": status, "exception_info": ""}


if __name__ == "__main__":
    config = get_config_from_spec(builtin_config_dir / "mini.yaml")
    # The prefix makes it use OPENAI_BASE_URL. The pool puts the run's own model in.
    model = Model(**config["model"], model_name="openai/policy")
    agent = DefaultAgent(model, Environment(**config["environment"]), **config["agent"])
    agent.run(sys.stdin.read())
