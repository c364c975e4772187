"""Installing an agent that is known by name, once for a machine, to show it to sandboxes."""

import asyncio
import os
import platform
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from string import Template

import uv

from rollpool_episode.api.named_agents import NamedAgent, entry
from rollpool_protocol.errors import UsageError
from rollpool_worker.runtimes import leftovers, portable_python
from rollpool_worker.runtimes.base import run_program
from rollpool_worker.runtimes.node_files import locked

# By npm's names. A baseline build needs no AVX2.
_ARCHES = {"x86_64": ("x64", "x64-baseline"), "aarch64": ("arm64", "arm64")}
_NPM_FLAGS = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]


async def provide(harness: str) -> Path:
    """The folder of NAME@VERSION, which exists only once it is whole. Raises UsageError."""
    if sys.platform != "linux" or platform.machine() not in _ARCHES:
        raise UsageError(f"{harness} needs a worker on Linux, with an x86-64 or ARM64 processor.")
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cache = os.environ.get("ROLLPOOL_AGENT_CACHE") or f"{cache}/rollpool/agents"
    folder = Path(cache, platform.machine(), harness).absolute()
    try:
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            async with locked([Path(f"{folder}.lock")]):
                if not folder.exists():
                    await _install(entry(harness), folder)
    except (OSError, subprocess.SubprocessError) as error:
        raise UsageError(
            f"{harness} cannot be installed on {socket.gethostname()}: {error}\n"
            "ROLLPOOL_AGENT_CACHE can name another folder for it, or one that has it already."
        ) from None
    return folder


async def _install(agent: NamedAgent, folder: Path) -> None:
    drafts = Path(f"{folder}.drafts")
    await asyncio.to_thread(leftovers.remove_tree, drafts)  # A dead worker may have left one.
    drafts.mkdir(exist_ok=True)
    # A name of its own, since a dead worker's installer may not have ended yet.
    draft = Path(tempfile.mkdtemp(dir=drafts))
    arch, baseline_arch = _ARCHES[platform.machine()]

    def filled(text: str) -> str:
        values = {"version": agent.version, "arch": arch, "baseline_arch": baseline_arch}
        return Template(text).substitute(values)

    async def run(*command: str | Path) -> None:
        if failure := await run_program(list(map(str, command)), drafts / "log", os.environ):
            raise OSError(f"{os.path.basename(command[0])} failed: {failure}")

    try:
        if agent.npm:
            if not shutil.which("npm"):
                raise OSError("that takes npm, which is not on the worker's PATH.")
            packages = [f"{name}@npm:{filled(spec)}" for name, spec in agent.npm.items()]
            await run(
                "npm", "install", *_NPM_FLAGS, "--loglevel=error", "--prefix", draft, *packages
            )
        if agent.pypi:
            await run(
                *(uv.find_uv_bin(), "pip", "install", "--quiet", "--python", sys.executable),
                *("--target", draft / portable_python.SITE_PACKAGES, "--compile-bytecode"),
                *("--link-mode=copy", filled(agent.pypi)),
            )
            await asyncio.to_thread(portable_python.assemble_whole, draft)
        await run("chmod", "-R", "a+rX", draft)  # The image may name any user.
        await run("sync", "--file-system", draft)  # It must outlast a power cut, or not exist.
        draft.rename(folder)
    finally:
        await asyncio.to_thread(leftovers.remove_tree, drafts)
