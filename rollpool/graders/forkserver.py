"""The parent of the grader processes: `python -m rollpool.graders.forkserver MODULE FD`.

It imports MODULE once, and forks for each socket that it is sent, so a killed process is replaced
in milliseconds. On a socket, a request and its reply are one line of JSON each.
"""

import contextlib
import importlib
import json
import os
import resource
import signal
import socket
import sys
import traceback
from types import ModuleType

import psutil

_MEMORY_BYTES = 1 << 30  # Beyond what a process starts with.


def main(module_name: str, control: socket.socket) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends when its owner does.
    try:
        module = importlib.import_module(module_name)
        module.prepare()
    except Exception:
        _send(control, error=traceback.format_exc(limit=-3))
        return
    _send(control, result=True)
    children: dict[int, socket.socket] = {}

    def reap(*_: object) -> None:
        while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with children.pop(ended[0]) as line:
                _send(line, exit=os.waitstatus_to_exitcode(ended[1]))

    signal.signal(signal.SIGCHLD, reap)
    try:
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            line = socket.socket(fileno=descriptors[0])
            line.setblocking(True)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
            if not (pid := os.fork()):
                try:
                    for other in control, *children.values():
                        other.close()
                    _serve(module, line)
                finally:
                    os._exit(0)
            children[pid] = line
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        for pid in children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _serve(module: ModuleType, line: socket.socket) -> None:
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit.
        most = psutil.Process().memory_info().vms + _MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for request in line.makefile("rb"):
        seconds, arguments = json.loads(request)
        # The kernel kills us when this much CPU time is used, even deep inside C code.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            reply: dict[str, object] = {"result": module.check(*arguments)}
        except MemoryError:
            reply = {"result": None}
        except Exception:
            reply = {"error": traceback.format_exc(limit=-3)}
        signal.setitimer(signal.ITIMER_PROF, 0)
        _send(line, **reply)


def _send(line: socket.socket, **message: object) -> None:
    with contextlib.suppress(OSError):
        line.sendall(json.dumps(message).encode() + b"\n")


if __name__ == "__main__":
    main(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
    os._exit(0)
