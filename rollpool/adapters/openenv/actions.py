"""Turning a model's replies and tool calls into actions, and observations into text."""

import json
import re
from typing import Any

from pydantic_core import from_json

from rollpool.adapters.listed_tools import listed_tool
from rollpool.adapters.openenv.session import EnvSession, Refused
from rollpool.graders import spoken
from rollpool_episode.api.toolset import Toolset
from rollpool_episode.errors import InfrastructureError

_FENCED = re.compile(r"```(?:json)?(.*?)```", re.DOTALL)


class Actions:
    """How a reply becomes an action of the server's schema."""

    def __init__(self, schema: dict[str, Any]) -> None:
        fields = {k: v for k, v in schema.get("properties", {}).items() if k != "metadata"}
        self.are_tools = not fields or fields.keys() == {"type", "tool_name", "arguments"}
        """Whether the server may have tools. One whose actions have no fields may have none."""
        self._schema = schema | {"properties": fields}
        only = next(iter(fields.values())) if len(fields) == 1 else {}
        is_text = only.get("type") == "string" and not only.keys() & {"enum", "const"}
        self._text_field = next(iter(fields)) if is_text else None
        self._about = only.get("description")

    def instructions(self) -> str:
        if self._text_field is None:
            schema = json.dumps(self._schema, ensure_ascii=False)
            return f"Reply with your next action alone, as a JSON object of this schema:\n{schema}"
        about = f" ({self._about})" if self._about else ""
        return f"Your whole reply is sent to the environment as its {self._text_field}{about}."

    def read(self, reply: str) -> dict[str, Any]:
        reply = spoken(reply).strip()
        if self._text_field is not None:
            return {self._text_field: reply}
        text = [reply, *_FENCED.findall(reply)][-1]
        for candidate in reply, text[text.find("{") : text.rfind("}") + 1]:
            try:
                if isinstance(action := from_json(candidate, allow_inf_nan=False), dict):
                    return action
            except ValueError:
                continue
        raise Refused("the reply holds no JSON object")


def observation_text(answer: dict[str, Any]) -> str:
    """What the model is shown. Metadata may hold answers, so it is shown only as a last resort."""
    seen = dict(answer.get("observation") or {})
    metadata = seen.pop("metadata", None)
    seen = seen or metadata or {}
    if len(seen) == 1 and isinstance(only := next(iter(seen.values())), str):
        return only
    return json.dumps(seen, ensure_ascii=False) if seen else ""


class SessionTools(Toolset):
    """The tools that one session lists."""

    def __init__(self, session: EnvSession, listed: list[dict[str, Any]]) -> None:
        self._session = session
        self._rollpool_offers = [
            listed_tool(
                tool["name"], tool.get("description") or "", tool["input_schema"], self._call
            )
            for tool in listed
        ]

    async def _call(self, name: str, arguments: dict[str, Any]) -> str:
        action = {"type": "call_tool", "tool_name": name, "arguments": arguments}
        seen = (await self._session.step(action)).get("observation") or {}
        if error := seen.get("error"):
            is_fault = error.get("error_type") == "transport_error"
            raise (InfrastructureError if is_fault else Refused)(error.get("message"))
        if "result" not in seen:
            return observation_text({"observation": seen})
        result = seen["result"]
        if not (isinstance(result, dict) and isinstance(result.get("content"), list)):
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
        text = "\n".join(part.get("text", f"[{part.get('type')}]") for part in result["content"])
        if result.get("is_error") or result.get("isError"):
            raise Refused(text)
        return text
