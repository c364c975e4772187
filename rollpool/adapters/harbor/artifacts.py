"""Carrying a task's artifacts from the agent's sandbox to a separate verifier's."""

import asyncio
import io
import posixpath
import tarfile
from pathlib import PurePosixPath

from rollpool.adapters.harbor.config import Artifact
from rollpool.adapters.harbor.container import Container, StepFailed

_MOST_BYTES = 256 << 20
_ARCHIVE = "/logs/artifacts.tar"
_PACK = f'[ ! -e "$1" ] || tar -cf {_ARCHIVE} -C / "${{@:2}}" -- "${{1#/}}" || [ $? = 1 ]'
_UNPACK = f'rm -rf -- "$1" && tar -xpof {_ARCHIVE} -C / && rm {_ARCHIVE}'


async def carry(artifact: Artifact, source: Container, target: Container) -> None:
    """Put a file or a folder at the same path, in place of what was there."""
    path = posixpath.normpath(posixpath.join(source.runtime.workdir, artifact.source))
    await source.runtime.write(_ARCHIVE, b"")
    await source.shell(_PACK, path, *(f"--exclude={pattern}" for pattern in artifact.exclude))
    if packed := await source.runtime.read(_ARCHIVE, max_bytes=_MOST_BYTES):
        await target.runtime.write(_ARCHIVE, await asyncio.to_thread(confined, packed, path))
        await target.shell(_UNPACK, path)


def confined(archive: bytes, top: str) -> bytes:
    """A copy with only plain files, folders and links that stay in `top`. The agent wrote it."""
    copy, links = io.BytesIO(), set[PurePosixPath]()
    try:
        with (
            tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as old,
            tarfile.open(fileobj=copy, mode="w") as new,
        ):
            members = {PurePosixPath(posixpath.normpath(f"/{m.name}")): m for m in old}
            links.update(path for path, member in members.items() if member.issym())
            for path, member in members.items():
                if not path.is_relative_to(top) or not links.isdisjoint(path.parents):
                    continue
                entry, content = tarfile.TarInfo(str(path)[1:]), None
                entry.mode, entry.mtime = member.mode & 0o777, member.mtime
                if member.isdir():
                    entry.type = tarfile.DIRTYPE
                elif member.issym():
                    entry.type, entry.linkname = member.type, posixpath.normpath(member.linkname)
                    leads_to = posixpath.normpath(path.parent / entry.linkname)
                    if path == PurePosixPath(top) or not PurePosixPath(leads_to).is_relative_to(
                        top
                    ):
                        continue
                elif (content := old.extractfile(member)) is not None:
                    entry.size = content.seek(0, io.SEEK_END)
                    content.seek(0)
                else:
                    continue
                if copy.tell() + entry.size > _MOST_BYTES:
                    raise StepFailed(f"the artifact {top} is over {_MOST_BYTES:,} bytes")
                new.addfile(entry, content)
    except (tarfile.TarError, KeyError, OverflowError, RecursionError) as error:
        raise StepFailed(f"the artifact {top} cannot be read: {error}") from None
    return copy.getvalue()
