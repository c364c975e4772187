"""Keeping files and a git patch in a trace. One that cannot be read is noted, and is no error."""

from __future__ import annotations

import base64
import posixpath
import re
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from rollpool_protocol.messages.events import Artifact
from rollpool_protocol.text import encodable, shorten

if TYPE_CHECKING:
    from rollpool_episode.api.runtime import Result, Runtime

TOTAL_BYTES = 32 << 20
LEFT_OUT = "patch.left_out"
_GIT_S, _MOST_NEW_FILES, _MOST_READ_BYTES, _HEADER_BYTES = 120, 5000, 64 << 20, 200
_GIT_SETTINGS = (
    "--literal-pathspecs",
    "-c",
    "core.fsmonitor=false",
    "-c",
    "core.hooksPath=/dev/null",
)
_PLAIN_DIFF = [
    *("--binary", "-U3", "--no-renames", "--no-ext-diff", "--no-textconv", "--no-color"),
    *("--ignore-submodules", "--src-prefix=a/", "--dst-prefix=b/"),
]
_LISTED = re.compile(r"(?m)^([-l])r\S+ +\d+ +\d+ +\d+ +(\d+) +\S+ +\S+ +\S+ (.*)$")


async def keep_file(
    runtime: Runtime, kept: dict[str, Artifact], name: str, path: str, max_bytes: int
) -> None:
    kept.pop(name := encodable(name), None)
    try:
        kept[name] = _artifact(await runtime.read(path, max_bytes=_room(kept, max_bytes)))
    except OSError as error:
        kept[name] = Artifact(omitted=encodable(error.strerror or str(error)))


async def keep_patch(
    runtime: Runtime, kept: dict[str, Artifact], repo: str, base: str, max_bytes: int
) -> None:
    """What does not fit, or is no plain file, is left out and listed. The rest is kept."""
    env, deadline = {"LC_ALL": "C"}, time.monotonic() + _GIT_S

    async def run(*command: str, names: Sequence[str] = ()) -> Result:
        left, listed = max(1, deadline - time.monotonic()), "".join(f"{n}\0" for n in names)
        return await runtime.run(
            command, env=env, input=listed, timeout=left, max_output_bytes=_MOST_READ_BYTES
        )

    async def git(*arguments: str, names: Sequence[str] = ()) -> str:
        result = await run("git", "-C", repo, *_GIT_SETTINGS, *arguments, names=names)
        if result.exit_code and not (result.exit_code == 1 and "--ignore-errors" in arguments):
            why = "it took too long" if result.timed_out else shorten(result.stderr.strip(), 500)
            raise OSError(f"git {arguments[0]} failed: {why}")
        return result.stdout.removesuffix("\n")

    for name in "patch", LEFT_OUT:
        kept.pop(name, None)
    room = _room(kept, max_bytes)
    try:
        tree = await git("rev-parse", "--verify", "--end-of-options", f"{base}^{{tree}}")
        scratch = f"{await git('rev-parse', '--absolute-git-dir')}/rollpool-{secrets.token_hex(8)}"
        env["GIT_INDEX_FILE"] = f"{scratch}.index"  # The agent's own index stays as it is.
        await git("read-tree", tree)
        new = (await git("ls-files", "-z", "--others", "--exclude-standard")).split("\0")[:-1]
        counts = Counter(map(_kind, new))
        few = sorted(new, key=lambda name: counts[_kind(name)])[:_MOST_NEW_FILES]
        sizes = await run("xargs", "-0", "ls", "-lnd", "--", names=[f"{repo}/{n}" for n in few])
        if chosen := _small_enough(sizes.stdout, f"{repo}/", set(few), room):
            listed = "--pathspec-from-file=-", "--pathspec-file-nul"
            await git("add", "--intent-to-add", "--ignore-errors", *listed, names=chosen)
        await git("diff", *_PLAIN_DIFF, f"--output={scratch}.patch", tree, "--")
        patch = await runtime.read(f"{scratch}.patch", max_bytes=_MOST_READ_BYTES)
    except OSError as error:
        kept["patch"] = Artifact(omitted=encodable(error.strerror or str(error)))
        return
    patch, too_long = _fitted(patch, chosen, room)
    kept["patch"] = _artifact(patch)
    if left_out := too_long + sorted(set(new) - set(chosen)):
        kept[LEFT_OUT] = Artifact(shorten("\n".join(left_out), 10_000))
    if too_long and not patch:
        kept["patch"] = Artifact(omitted=f"It is over the limit of {room:,} bytes")


def _kind(name: str) -> tuple[str, str]:
    """Litter comes in heaps, such as an environment's modules or a run's logs."""
    return name.partition("/")[0] if "/" in name else "", posixpath.splitext(name)[1]


def _small_enough(listing: str, folder: str, names: set[str], room: int) -> list[str]:
    """The readable files and links in the output of `ls -l` that fit, small heaps first."""
    sizes, heaps = {}, Counter[tuple[str, str]]()
    for kind, size, path in _LISTED.findall(listing):
        name = (path.partition(" -> ")[0] if kind == "l" else path).removeprefix(folder)
        if name in names:
            sizes[name] = int(size) + _HEADER_BYTES
            heaps[_kind(name)] += sizes[name]
    ranked = sorted((heaps[_kind(name)], size, name) for name, size in sizes.items())
    totals = accumulate(size for _, size, _ in ranked)
    return [name for (*_, name), total in zip(ranked, totals, strict=True) if total <= room]


def _fitted(patch: bytes, new: list[str], room: int) -> tuple[bytes, list[str]]:
    """A patch within `room`, and the files that it lacks. Small edits come first, then `new`."""
    parts: dict[bytes, bytes] = {}
    for part in re.split(rb"(?m)^(?=diff --git )", patch)[1:]:
        head = part.partition(b"\n")[0]
        parts[head] = parts.get(head, b"") + part  # A file that has become a link has two.
    ranks = {f"diff --git a/{name} b/{name}".encode(): rank for rank, name in enumerate(new)}
    too_long = []
    for head in sorted(parts, key=lambda head: (ranks.get(head, -1), len(parts[head]))):
        if len(parts[head]) <= room:
            room -= len(parts[head])
        else:
            too_long.append(head.rpartition(b" b/")[2].decode(errors="replace"))
            del parts[head]
    return b"".join(parts.values()), too_long


def _room(kept: dict[str, Artifact], max_bytes: int) -> int:
    used = sum(len(artifact.content) for artifact in kept.values())
    return max(0, min(max_bytes, TOTAL_BYTES - used))


def _artifact(data: bytes) -> Artifact:
    try:
        return Artifact(data.decode())
    except UnicodeDecodeError:
        return Artifact(base64.b64encode(data).decode(), "base64")
