"""Asking a broker for its status without opening a run."""

import asyncio
from typing import Any

import msgspec
import uvloop

from rollpool_protocol import wire
from rollpool_protocol.errors import PoolError
from rollpool_protocol.keys import Key
from rollpool_protocol.sockets import DialSocket, new_peer_id

_PATIENCE_S = 5.0


class _Inquirer:
    def __init__(self) -> None:
        self.answers: asyncio.Queue[wire.StatusReply | str] = asyncio.Queue()

    def greet(self) -> wire.Message:
        return wire.StatusRequest()

    def receive(self, message: wire.Message) -> None:
        if isinstance(message, wire.StatusReply):
            self.answers.put_nowait(message)

    def refused(self, reason: str) -> None:
        self.answers.put_nowait(reason)

    def flush(self) -> None:
        pass


def fetch_status(address: str, key: Key | None = None) -> dict[str, Any]:
    async def ask() -> wire.StatusReply | str:
        inquirer, socket = _Inquirer(), DialSocket(address, new_peer_id(), key)
        socket.link.attach(inquirer)
        try:
            return await asyncio.wait_for(inquirer.answers.get(), _PATIENCE_S)
        except TimeoutError:
            advice = socket.diagnosis() or "Check the address."
            raise PoolError(
                f"no broker answered at {address} in {_PATIENCE_S:g} s. {advice}"
            ) from None
        finally:
            socket.close()

    answer = uvloop.run(ask())
    if isinstance(answer, str):
        raise PoolError(f"the broker at {address} refuses this client: {answer}")
    status: dict[str, Any] = msgspec.to_builtins(answer.status)
    return status
