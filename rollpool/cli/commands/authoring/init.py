"""What `rollpool init` does."""

import importlib.util
import keyword
import re
import shlex
from pathlib import Path
from string import Template

from rollpool.tasksets import BUILT_IN
from rollpool_protocol.errors import UsageError

_TEMPLATES = Path(__file__).with_name("templates")
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*")
_SECTION = re.compile(r"^#if (not )?(\w+)\n(.*?)^#end\n", re.MULTILINE | re.DOTALL)


def create(where: str, tools: bool, harness: bool, repository: bool) -> None:
    if repository and (tools or harness):
        raise UsageError("--repository is played with the bash harness, so give it alone.")
    folder = Path(where)
    name = folder.name or folder.absolute().name
    words = re.split("[-_]", name)
    module, wanted = "_".join(words).lower(), {"tools": tools, "harness": harness}
    cls = "".join(word[:1].upper() + word[1:] for word in words).removesuffix("Taskset") + "Taskset"
    if not _NAME.fullmatch(name) or len(name) > 64:
        raise UsageError(
            f"{name!r} cannot name a package. Start with a letter, and use up to 64 letters, "
            "digits and single - or _, as in my-tasks."
        )
    if name in BUILT_IN or keyword.iskeyword(module) or module == "tests" or _is_importable(module):
        raise UsageError(
            f"{name!r} is taken by a built-in taskset, a module or Python. Choose another."
        )
    files = {"pyproject.toml": "pyproject.toml", "README.md": "README.md"}
    files |= {f"{module}/{stem}.py": f"{stem}.py" for stem in ("__init__", "taskset")}
    files |= {f"{module}/{stem}.py": f"{stem}.py" for stem in wanted if wanted[stem]}
    files[f"tests/test_{module}.py"] = "test.py"
    if repository:
        files[f"{module}/taskset.py"] = "repository_taskset.py"
        files[f"{module}/project/stats.py"] = "repository_code.py"
        files[f"tests/test_{module}.py"] = "repository_test.py"
    wanted["repository"] = repository
    try:
        if folder.exists() and any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise UsageError(f"{folder} is not empty. Choose another name, or move it away.")
        for target, template in files.items():
            text = (_TEMPLATES / f"{template}.txt").read_text("utf-8")
            text = _SECTION.sub(lambda m: m[3] if wanted[m[2]] != bool(m[1]) else "", text)
            (path := folder / target).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(Template(text).substitute(name=name, module=module, cls=cls), "utf-8")
            print(path)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}.") from None
    print(f"\nNext: cd {shlex.quote(where)} && pip install -e . && rollpool validate {name}")


def _is_importable(module: str) -> bool:
    """A bare folder of that name does not count."""
    spec = importlib.util.find_spec(module)
    return spec is not None and spec.origin is not None
