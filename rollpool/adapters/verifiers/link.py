"""The process that imports verifiers. Each of our processes has one for each interpreter."""

import atexit
import contextlib
import itertools
import json
import queue
import subprocess
import sys
import threading
import uuid
from concurrent.futures import Future, InvalidStateError
from pathlib import Path
from typing import IO, Any

_HOST = Path(__file__).with_name("host") / "__init__.py"
# Under a name of its own: that interpreter may not have rollpool, and must not see its neighbours.
_BOOT = """
import importlib.util as util, sys
spec = util.spec_from_file_location("rollpool_host", sys.argv.pop())
spec.loader.exec_module(sys.modules.setdefault(spec.name, util.module_from_spec(spec)))
from rollpool_host.main import main
main()
"""
_EXIT_S = 15.0  # The host gives itself less.


class HostError(Exception):
    """A request failed. The text is the host's."""


class HostLost(HostError):
    pass


class Answer(Future[Any]):
    def __init__(self, host: "Host", id: int) -> None:
        super().__init__()
        self._host, self._id = host, id

    def stop(self, reason: str) -> None:
        """Have a rollout wind up and be scored."""
        self._host.send({"method": "stop", "id": self._id, "reason": reason})

    def abandon(self) -> None:
        if self._host.waiting.pop(self._id, None) is not None:
            self._host.send({"method": "cancel", "id": self._id})


class Host:
    """Threads do the I/O, so that `load` and a worker's event loop can both use it."""

    def __init__(self, python: str) -> None:
        self.users = 0
        self.waiting: dict[int, Answer] = {}
        self.loss: str | None = None
        self._ids, self._lock = itertools.count(), threading.Lock()
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        # From a thread of its own, or it would be killed with the rollout that first needed it.
        self._life = threading.Thread(target=self._live, args=(python,), daemon=True)
        self._life.start()

    def ask(self, method: str, **fields: object) -> Answer:
        answer = Answer(self, id := next(self._ids))
        with self._lock:
            if self.loss is not None:
                answer.set_exception(HostLost(self.loss))
            else:
                self.waiting[id] = answer
        self.send({"method": method, "id": id, **fields})
        return answer

    def send(self, message: object) -> None:
        self._outbox.put(json.dumps(message).encode() + b"\n")

    def close(self) -> None:
        self._outbox.put(None)
        self._life.join(_EXIT_S)

    def _live(self, python: str) -> None:
        pipe = subprocess.PIPE
        try:
            process = subprocess.Popen([python, "-P", "-c", _BOOT, _HOST], stdin=pipe, stdout=pipe)
        except (OSError, ValueError) as error:
            self._lose(f"the interpreter {python} cannot be started: {error}")
            return
        reader = threading.Thread(target=self._read, args=(process.stdout,), daemon=True)
        reader.start()
        threading.Thread(target=self._write, args=(process.stdin,), daemon=True).start()
        status = process.wait()
        reader.join(1)  # What it has forked may keep the pipe open.
        self._outbox.put(None)
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        self._lose(f"the process that runs verifiers under {python} {how}")

    def _lose(self, reason: str) -> None:
        with self._lock:
            self.loss, waiting, self.waiting = reason, self.waiting, {}
        for answer in list(waiting.values()):
            with contextlib.suppress(InvalidStateError):
                answer.set_exception(HostLost(reason))

    def _write(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:
            while (line := self._outbox.get()) is not None:
                pipe.write(line)
                pipe.flush()

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                # An interpreter's start-up files may print before the host has taken the pipe.
                with contextlib.suppress(ValueError, KeyError, TypeError, InvalidStateError):
                    reply = json.loads(line)
                    answer = self.waiting.pop(reply["id"])
                    if "error" in reply:
                        answer.set_exception(HostError(reply["error"]))
                    else:
                        answer.set_result(reply["value"])


_hosts: dict[str, Host] = {}
_changing = threading.Lock()


class Environment:
    """One loaded environment. If its host dies, the next request loads it in a new one."""

    def __init__(self, python: str | None, name: str, args: dict[str, Any]) -> None:
        self._python = python or sys.executable
        self._spec = {"key": uuid.uuid4().hex, "name": name, "args": args}
        self._host: Host | None = None

    def ask(self, method: str, **arguments: object) -> Answer:
        with _changing:
            host = _hosts.get(self._python)
            if host is None or host.loss is not None:
                host = _hosts[self._python] = Host(self._python)
            if host is not self._host:
                self._host = host
                host.users += 1
        return host.ask(method, environment=self._spec, arguments=arguments)

    def tell(self, method: str, **arguments: object) -> None:
        """Starts no host and takes no lock, so the garbage collector may call it."""
        if self._host is not None:
            request = {"method": method, "id": -1, "environment": self._spec}
            self._host.send(request | {"arguments": arguments})

    def close(self) -> None:
        """Blocks until the environment has been torn down."""
        with _changing:
            host, self._host = self._host, None
            if host is None:
                return
            host.users -= 1
            if (is_last := not host.users) and _hosts.get(self._python) is host:
                del _hosts[self._python]
        if is_last:
            host.close()
        else:
            with contextlib.suppress(HostError, TimeoutError):
                host.ask("close", environment=self._spec).result(_EXIT_S)


@atexit.register
def _close_all() -> None:
    for host in list(_hosts.values()):
        host.close()
