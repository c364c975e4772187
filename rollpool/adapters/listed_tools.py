"""Tools that an environment lists by their schemas, and runs itself."""

import re
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import RootModel

from rollpool_worker.usercode.signatures import Method, Tool, chat_schema


def listed_tool(
    name: str,
    description: str,
    parameters: dict[str, Any],
    run: Callable[[str, dict[str, Any]], Awaitable[str]],
) -> Tool:
    """A stateful tool that passes its name and its arguments, unchecked, to `run`."""

    async def call(_: object, arguments: dict[str, Any]) -> str:
        return await run(name, arguments)

    shown = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]
    schema, method = chat_schema(shown, description, parameters), Method(shown, call, {})
    return Tool(shown, schema, True, method, RootModel[dict[str, Any]], {"root": "arguments"})
