"""A copy of just enough of this machine's Python to run the init in any image.

It brings its own loader and C library, so the image needs no Python, nor even the same libc.
"""

import asyncio
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from rollpool_episode.errors import InfrastructureError
from rollpool_worker.process.child import worker_owned
from rollpool_worker.runtimes.base import INIT_SCRIPT, PYTHON_FLAGS
from rollpool_worker.runtimes.node_files import SandboxNode, locked

INSIDE = "/.rollpool"
COMMAND = [
    *(f"{INSIDE}/lib/loader", "--library-path", f"{INSIDE}/lib"),
    *(f"{INSIDE}/bin/init", *PYTHON_FLAGS, f"{INSIDE}/sandbox_init.py"),
]
_STDLIB = Path(sys.platlibdir, f"python{sysconfig.get_config_var('py_version_short')}")
SITE_PACKAGES = _STDLIB / "site-packages"
_NOT_COPIED = ("site-packages", "test", "idlelib", "config-*", "_tkinter*", "*.opt-?.pyc")
_LIST_MODULES = """
import sys
exec(open(sys.argv[1]).read(), {"__name__": "sandbox_init"})
import binascii, encodings.ascii, encodings.latin_1
for module in list(sys.modules.values()):
    print(getattr(module, "__file__", None) or "")
"""
_LIBRARY = re.compile(r"^\s*(?:(\S+) => )?(/.*) \(0x[0-9a-f]+\)$", re.MULTILINE)


async def provide(node: SandboxNode) -> Path:
    """The copy's folder. The first worker of a node to ask makes it."""
    folder = node.folder / "python"
    if not folder.exists():
        async with locked([node.folder / "python.lock"]):
            if not folder.exists():
                draft = node.new_folder_name()
                try:
                    await asyncio.to_thread(_assemble, draft)
                except (OSError, subprocess.SubprocessError) as error:
                    raise InfrastructureError(
                        f"cannot copy Python for containers, which takes Linux and ldd: {error}"
                    ) from None
                draft.rename(folder)
    return folder


def _assemble(folder: Path) -> None:
    python = os.path.realpath(sys.executable)
    modules = list(filter(None, _lines([python, *PYTHON_FLAGS, "-c", _LIST_MODULES, INIT_SCRIPT])))
    extensions = [path for path in modules if not path.endswith(".py")]
    sources = [path for path in {*modules, os.__file__} if path.endswith(".py")]
    caches = filter(os.path.exists, map(importlib.util.cache_from_source, sources))
    home = os.path.dirname(os.path.realpath(os.__file__))

    files = {Path("sandbox_init.py"): INIT_SCRIPT}
    for path in [*sources, *caches]:
        place = Path(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        files[_STDLIB / place.relative_to(home)] = path
    files |= {_STDLIB / "lib-dynload" / os.path.basename(path): path for path in extensions}
    (folder / _STDLIB / "lib-dynload").mkdir(parents=True)
    _copy(files | _interpreter(extensions), folder)
    for entry in [folder, *folder.rglob("*")]:
        entry.chmod(0o755)  # The image may name any user.


def assemble_whole(folder: Path) -> None:
    """Make a copy with all of the standard library, around the packages in `SITE_PACKAGES`."""
    shutil.copytree(
        os.path.dirname(os.path.realpath(os.__file__)),
        folder / _STDLIB,
        ignore=shutil.ignore_patterns(*_NOT_COPIED),
        ignore_dangling_symlinks=True,
        dirs_exist_ok=True,
    )
    files = _interpreter([str(path) for path in folder.rglob("*.so")])
    _copy({to: path for to, path in files.items() if not path.startswith(f"{folder}/")}, folder)


def _interpreter(extensions: list[str]) -> dict[Path, str]:
    """Python's program, its loader, and the libraries that it and these extensions need."""
    files = {Path("bin/init"): (python := os.path.realpath(sys.executable))}
    for name, path in _LIBRARY.findall("\n".join(_lines(["ldd", python, *extensions]))):
        is_loader = os.path.basename(path).startswith(("ld-", "ld64."))
        files[Path("lib", "loader" if is_loader else os.path.basename(name or path))] = path
    return files


def _copy(files: dict[Path, str], folder: Path) -> None:
    for place, source in files.items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source, folder / place)


@worker_owned()
def _lines(command: list[str]) -> list[str]:
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    return done.stdout.splitlines()
