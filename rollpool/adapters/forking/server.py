"""Runs as a script, under any Python. It loads a library once, and forks for each use of it.

Its arguments are a file and JSON. The file's `start` takes that JSON's fields, and returns a
session, of which each fork has a copy. Each socket that arrives on standard input gets a fork, and
carries a line of JSON each way for a call of one of the session's methods.
"""

import contextlib
import gc
import json
import os
import runpy
import signal
import socket
import sys
import traceback
from typing import Any

_PATIENCE_S = 600  # A fork that hangs would otherwise outlive its rollout.


def serve(connection: socket.socket, session: Any) -> None:
    with connection.makefile("rb") as lines:
        for line in lines:
            name, arguments = json.loads(line)
            signal.alarm(_PATIENCE_S)
            try:
                answer = json.dumps({"result": getattr(session, name)(**arguments)})
            except Exception:
                answer = json.dumps({"error": traceback.format_exc(limit=-3)})
            signal.alarm(0)
            connection.sendall(answer.encode() + b"\n")


def main(script: str, settings: dict[str, Any]) -> None:
    try:
        session = runpy.run_path(script)["start"](**settings)
    except ModuleNotFoundError as error:
        extra = os.path.basename(os.path.dirname(script)).replace("_", "-")
        sys.exit(
            f"{error} in {sys.executable}. Install rollpool's extra {extra!r}, "
            "or name a Python that has it with --set python=PATH."
        )
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control = socket.socket(fileno=0)
    with contextlib.suppress(ConnectionError):
        control.sendall(b"!")
        while files := socket.recv_fds(control, 1, 1)[1]:
            with socket.socket(fileno=files[0]) as connection:
                if not os.fork():
                    try:
                        control.close()
                        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                        serve(connection, session)
                    finally:
                        os._exit(0)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
