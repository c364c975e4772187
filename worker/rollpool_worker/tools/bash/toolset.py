"""The tools of the `bash` harness: a shell and a file editor in the rollout's runtime."""

import asyncio
from typing import Annotated, Any, cast

from pydantic import Field

from rollpool_episode.api.decorators import tool
from rollpool_episode.api.runtime import Runtime
from rollpool_episode.api.toolset import State, Toolset
from rollpool_worker.process.excerpt import Excerpt
from rollpool_worker.tools.bash.shell import Shell

_SHOWN_BYTES = 16 << 10  # From each end of a command's output.


class Terminal(State):
    """One seat's shell. Unlike other state, it is not shared between seats."""

    shell: Shell = Field(default_factory=Shell)
    turn: asyncio.Lock = Field(default_factory=asyncio.Lock)  # A reply's calls run in its order.


class BashHarness(Toolset):
    @tool
    async def bash(
        self,
        runtime: Runtime,
        terminal: Terminal,
        command: str,
        timeout: Annotated[float, Field(gt=0, description="Seconds until it is stopped.")] = 120,
    ) -> str:
        """Run a command in bash and return its output. It cannot ask for input.

        The working folder, variables and background jobs are kept from one call to the next.
        """
        if "\0" in command:
            raise ValueError("a command cannot hold a NUL character")
        output = Excerpt(_SHOWN_BYTES, _SHOWN_BYTES)
        async with terminal.turn, cast(Any, runtime)._rollpool_foreground():
            ending = await terminal.shell.run(runtime, command, timeout, output)
        text = output.text()
        if ending and text and not text.endswith("\n"):
            text += "\n"
        return text + ending or "[no output]"

    @tool
    async def write_file(self, runtime: Runtime, terminal: Terminal, path: str, text: str) -> str:
        """Create or overwrite a file. A relative path starts at the first working folder."""
        async with terminal.turn:
            await runtime.write(path, text)
        return f"Wrote {path}."

    @tool
    async def edit_file(
        self, runtime: Runtime, terminal: Terminal, path: str, old: str, new: str
    ) -> str:
        """Replace the text `old`, which must occur exactly once in a file, with `new`.

        A relative path starts at the first working folder.
        """
        if not old:
            raise ValueError("`old` is empty. To create a file, use write_file")
        async with terminal.turn:
            data, wanted = await runtime.read(path), old.encode()
            if (at := data.find(wanted)) < 0:
                raise ValueError(f"`old` does not occur in {path}. Copy it with its whitespace")
            if data.find(wanted, at + 1) >= 0:
                raise ValueError(f"`old` occurs more than once in {path}. Add the lines around it")
            await runtime.write(path, data.replace(wanted, new.encode()))
        return f"Edited {path}."
