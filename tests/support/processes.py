"""Real rollpool processes for tests, and waiting on conditions."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import psutil

from rollpool.client.status import fetch_status

ROLLPOOL = [sys.executable, "-m", "rollpool"]


def wait_until(condition, what="the condition", seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting for {what}")
        time.sleep(0.01)
    return value


def is_running(process):
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def rollpool(*arguments, env=None, seconds=240, **options):
    """Run a command to its end."""
    return subprocess.run(
        [*ROLLPOOL, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=seconds,
        env=os.environ | (env or {}),
        **options,
    )


class Cluster:
    """Brokers, nodes and other programs that a test starts. Their errors go to `log`."""

    def __init__(self, folder):
        self.folder, self.address, self._started = folder, None, []
        self.key = None  # For `status`.
        self.log = folder / "cluster.log"
        self._port = socket.socket()

    def start(self, command, **options):
        with self.log.open("a") as log:
            options = {"stdout": subprocess.PIPE, "stderr": log, "cwd": self.folder, **options}
            process = subprocess.Popen(list(map(str, command)), text=True, **options)
        self._started.append(process)
        return process

    def broker(self, *flags, **options):
        """A second call takes the same address."""
        bind = self.address or f"tcp://127.0.0.1:{self._reserve_port()}"
        process = self.start([*ROLLPOOL, "broker", "--bind", bind, *flags], **options)
        address = process.stdout.readline().strip()
        assert address, self.log.read_text()
        self.address = address
        return process

    def node(self, *flags, workers=1, **options):
        command = [*ROLLPOOL, "worker", "--broker", self.address, "--workers", workers, *flags]
        return self.start(command, **options)

    def status(self):
        return fetch_status(self.address, self.key)

    def workers(self, count):
        def joined():
            workers = self.status()["workers"]
            return len(workers) == count and workers

        return wait_until(joined, f"{count} workers")

    def _reserve_port(self):
        """So that no other test is given it while the broker is down. Only Linux allows this."""
        if sys.platform != "linux":
            return 0
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port.bind(("127.0.0.1", 0))
        return self._port.getsockname()[1]

    def close(self):
        family = []
        for process in self._started:
            if process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    parent = psutil.Process(process.pid)
                    family += [parent, *parent.children(recursive=True)]
                process.kill()
        for member in family:  # Stopped ones must run to notice that their parent has gone.
            with contextlib.suppress(psutil.Error):
                member.send_signal(signal.SIGCONT)
        for process in self._started:
            with process:
                pass
        self._port.close()
        try:
            wait_until(lambda: not any(map(is_running, family)), "the cluster to clean up")
        finally:
            for member in family:
                with contextlib.suppress(psutil.Error):
                    member.kill()
