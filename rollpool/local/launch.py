"""Run the model server as a child process, which keeps torch out of the caller's."""

import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rollpool_protocol.errors import UsageError

KEY_VARIABLE = "ROLLPOOL_WEIGHTS_KEY"


@contextmanager
def local_server(model: str, key: str = "") -> Iterator[str]:
    """Serve `model`, a Hugging Face name or a folder, and yield the base URL once it is ready.

    The server ends with the block, or with this process however that ends. Whoever has `key` may
    change its weights.
    """
    require_extra()
    # -P: a file of the user's, say tokenize.py, must not shadow a module that torch imports.
    command = [sys.executable, "-P", "-m", "rollpool.local", f"--parent={os.getpid()}", "--", model]
    with subprocess.Popen(
        command,
        env={**os.environ, KEY_VARIABLE: key},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is for the caller, who may still have calls to finish.
    ) as child:
        try:
            yield _wait_for_url(child, model)
        finally:
            child.kill()  # It holds nothing worth a graceful stop.


def require_extra() -> None:
    """Raise unless the server's dependencies are installed. Imports none of them."""
    missing = [name for name in ("torch", "transformers") if not importlib.util.find_spec(name)]
    if missing:
        raise UsageError(
            f"serving a model on this machine needs {' and '.join(missing)}. Install the extra "
            "'local': run `pip install '.[local]'` in your clone of rollpool."
        )


def _wait_for_url(child: subprocess.Popen[bytes], model: str) -> str:
    assert child.stdout is not None
    # No deadline, as a download can take hours. The pipe closes if the child dies.
    line = child.stdout.readline()
    if not line:
        status = child.wait()
        cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        raise UsageError(
            f"the model server {cause} while loading {model!r}. See its output above; if there is "
            "none it probably ran out of memory, so try a smaller model."
        )
    report: dict[str, str] = json.loads(line)
    if "error" in report:
        raise UsageError(report["error"])
    return report["url"]
