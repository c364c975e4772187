"""Removing what a sandbox leaves behind.

Whatever a sandbox makes outside its folder is first noted inside it. So the same code serves a
worker that stops a sandbox, and a node that cleans up after a dead worker.
"""

import contextlib
import json
import os
import shutil
import stat
import subprocess
from pathlib import Path

from rollpool_worker.process.child import worker_owned

SANDBOXES, CLAIMS, CACHE = "sandboxes", "claims", "cache"
_UNDO_S = 60


def sweep(node_folder: str, worker: str | None = None) -> None:
    """Clear up after one dead worker, or after all of a node's."""
    for folder in Path(node_folder, SANDBOXES).glob(f"{worker or '*'}.*"):
        clear(folder)
    for note in () if worker else list(Path(node_folder, CACHE).glob("*/undo")):
        clear(note.parent)
    for claim in Path(node_folder, CLAIMS).glob(f"*/{worker or '*'}"):
        claim.unlink(missing_ok=True)


@worker_owned()
def clear(folder: Path) -> None:
    with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
        quiet = subprocess.DEVNULL
        command = json.loads((folder / "undo").read_text())
        subprocess.run(command, stdin=quiet, stdout=quiet, stderr=quiet, timeout=_UNDO_S)
    with contextlib.suppress(OSError):
        release((folder / "workdir").readlink(), str(folder))
    remove_tree(folder)


def note_undo(folder: Path, command: list[str]) -> None:
    """Have `clear` run this command, such as one that removes a container."""
    (folder / "undo").write_text(json.dumps(command))


def drop_undo(folder: Path) -> None:
    (folder / "undo").unlink(missing_ok=True)


def note_workdir(folder: Path, workdir: Path) -> None:
    (folder / "workdir").unlink(missing_ok=True)
    (folder / "workdir").symlink_to(workdir)


def holder_link(workdir: Path) -> Path:
    return Path(f"{workdir}.holder")


def holder(workdir: Path) -> str | None:
    """The attempt that holds a working folder, as "START_TIME@SANDBOX_FOLDER"."""
    with contextlib.suppress(OSError):
        if holder_link(workdir).lstat().st_uid == os.geteuid():
            return os.readlink(holder_link(workdir))
    return None


def release(workdir: Path, owner: str) -> None:
    """Remove a working folder, if the sandbox whose folder is `owner` holds it.

    The path is freed in one step, so a remover that freezes cannot harm the next holder.
    """

    def is_held() -> bool:
        return (holder(workdir) or "").partition("@")[2] == owner

    gone = Path(f"{workdir}.{os.path.basename(owner)}")
    if is_held():
        with contextlib.suppress(OSError):
            workdir.rename(gone)
        if is_held():
            holder_link(workdir).unlink(missing_ok=True)
    remove_tree(gone)


@worker_owned()
def remove_tree(path: Path) -> None:
    """Remove a path, whatever modes the agent has set and however deep its folders go."""
    with contextlib.suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        if not stat.S_ISDIR(path.lstat().st_mode):
            path.unlink()
            return
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            subprocess.run([*command, "--", path], stderr=subprocess.DEVNULL)
