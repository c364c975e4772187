"""Tasksets for the client's tests."""

import asyncio
import itertools
import os
import subprocess
from pathlib import Path
from typing import Any

from pydantic import PrivateAttr

import rollpool as rp
from support.model import calls
from support.quiz import Question


def note(path, text):
    with open(path, "a") as file:
        file.write(f"{text}\n")


def notes(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


class Steps(rp.Toolset):
    def __init__(self, task):
        self.task = task

    @rp.tool
    async def step(self) -> str:
        """Take a step."""
        note(self.task.diary, f"step {self.task.prompt}")
        return "done"

    @rp.tool
    def daemon(self) -> str:
        """Start a program that leaves its session, its parent and its environment."""
        script = f"sleep 300 >/dev/null 2>&1 & echo daemon $! >> {self.task.diary}"
        subprocess.run(["sh", "-c", script], start_new_session=True, env={"PATH": os.defpath})
        return "started"


class Watched(Question):
    """Writes what happens to it in a diary."""

    diary: str

    async def setup(self):
        note(self.diary, f"setup {self.prompt}")

    async def teardown(self):
        note(self.diary, f"teardown {self.prompt}")

    def toolsets(self):
        return [Steps(self)]


class Diary(rp.Taskset[Watched]):
    path: str
    size: int = 4

    def load(self):
        return (self.task(index) for index in range(self.size))

    def task(self, index):
        return Watched(prompt=str(index), diary=self.path)

    def entries(self, kind):
        return sorted(line.split()[1] for line in notes(self.path) if line.startswith(kind))


class Endless(rp.Taskset[Question]):
    _drawn: int = PrivateAttr(0)
    _closed: bool = PrivateAttr(False)

    def load(self):
        try:
            for index in itertools.count():
                self._drawn += 1
                yield Question(prompt=str(index))
        finally:
            self._closed = True


class EndlessAsync(Endless):
    async def load(self):
        try:
            for index in itertools.count():
                await asyncio.sleep(0)
                self._drawn += 1
                yield Question(prompt=str(index))
        finally:
            self._closed = True


class Loose(Question):
    extra: Any = None


class Given(rp.Taskset[Question]):
    """Yields what it is given, and raises what is an exception."""

    _items: list = PrivateAttr()

    @classmethod
    def of(cls, *items):
        taskset = cls()
        taskset._items = items
        return taskset

    def load(self):
        for item in self._items:
            if isinstance(item, BaseException):
                raise item
            yield item


def hold(model, when=lambda request: True, otherwise="42"):
    """Keep the chosen requests waiting until the gate is opened."""
    gate = model.gate()

    async def script(request):
        if not when(request):
            return otherwise
        await gate.wait()
        return "42"

    model.script = script
    return gate


def hold_second_turn(model, tool="step"):
    return hold(model, lambda request: request.turn == 2, calls((tool, {})))


def is_idle(status):
    busy = [worker["in_flight"] for worker in status["workers"]]
    held = [run["unread"] + run["parked"] for run in status["runs"]]
    return not any([status["queued"], status["in_flight"], *busy, *held])
