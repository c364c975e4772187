"""Measure one system on one workload, in a fresh process; prints a line of JSON per concurrency.

    python bench/launch.py rollpool tools -c 64 1024

The first run after a change also compiles bytecode, so disregard its start-up time.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
import venv
from collections.abc import Sequence
from pathlib import Path

from meter import Figures
from rollpool.bench.model import simulated_model
from workloads import TOOL_CALLS

SYSTEMS = ("rollpool", "verifiers", "floor")

_HERE = Path(__file__).resolve().parent
_NEVER_MS = 3_600_000
_PATIENCE_S = 180
# Drivers inherit nothing else: no keys or proxies, and no PYTHONDONTWRITEBYTECODE, under which
# every process would compile its imports again and start slowly.
_INHERITED = ("PATH", "HOME", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "TMPDIR", "XDG_RUNTIME_DIR")
_OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "WANDB_MODE": "disabled",
}


def python_for(system: str) -> Path:
    """A peer runs in an environment of its own, installed on first use."""
    requirements = _HERE / f"{system}-requirements.txt"
    if not requirements.exists():
        return Path(sys.executable)
    home = _HERE / ".peers" / system
    python, installed = home / "bin" / "python", home / "installed.txt"
    if not installed.exists() or installed.read_text() != requirements.read_text():
        print(f"installing {system} into {home}", file=sys.stderr)
        venv.create(home, with_pip=True, symlinks=True)
        install = [str(python), "-m", "pip", "install", "--quiet", "-r", str(requirements)]
        if subprocess.run(install, stdout=sys.stderr).returncode:
            sys.exit(f"could not install {system}; pip's reason is above")
        installed.write_text(requirements.read_text())
    return python


def measure(
    system: str, workload: str, concurrency: Sequence[int], seconds: float, workers: int
) -> list[Figures]:
    """One set of figures for each concurrency, all from the same process."""
    python = python_for(system)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    environment = {name: os.environ[name] for name in _INHERITED if name in os.environ} | _OFFLINE
    limit_s = _PATIENCE_S + 2 * seconds * len(concurrency)
    with simulated_model(_NEVER_MS if workload == "inflight" else 0) as model:
        job = {
            "workload": workload,
            "concurrency": list(concurrency),
            "seconds": seconds,
            "workers": workers,
            "model_port": model.port,
            "launched_at": time.monotonic(),  # This clock is the same in every process.
        }
        command = [str(python), str(_HERE / f"drive_{system}.py"), json.dumps(job)]
        try:
            driver = subprocess.run(
                command, env=environment, stdout=subprocess.PIPE, timeout=limit_s
            )
        except subprocess.TimeoutExpired:
            sys.exit(
                f"{system} did not finish {workload} in {limit_s:.0f} s; lower the concurrency"
            )
    if driver.returncode:
        sys.exit(f"{system} failed on {workload} with status {driver.returncode}; see above")
    figures: list[Figures] = json.loads(driver.stdout.splitlines()[-1])
    return figures


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return number


def parser_with_shared_flags(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seconds", type=float, default=2, help="of each timing (default: 2)")
    parser.add_argument("--workers", type=positive, default=2, help="of rollpool (default: 2)")
    return parser


def main() -> None:
    parser = parser_with_shared_flags(__doc__)
    parser.add_argument("system", choices=SYSTEMS)
    parser.add_argument("workload", choices=TOOL_CALLS)
    parser.add_argument("-c", "--concurrency", type=positive, nargs="+", default=[64])
    args = parser.parse_args()
    for figures in measure(**vars(args)):
        print(json.dumps({name: round(value, 3) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
