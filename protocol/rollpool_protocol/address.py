"""Broker addresses: `tcp://HOST:PORT`, `HOST:PORT` or `ipc://PATH`."""

import ipaddress
import os
import re

from rollpool_protocol.errors import UsageError

_TCP = re.compile(r"(?:tcp://)?(?P<host>\[[0-9a-fA-F:.]+\]|[\w.*-]+):(?P<port>\d{1,5})", re.ASCII)
MAX_IPC_PATH_BYTES = 103  # The least of the platforms' limits.


def parse_address(text: str) -> str:
    """The address as ZeroMQ spells it."""
    if text.startswith("ipc://") and (path := text.removeprefix("ipc://")):
        if path.startswith("@"):
            raise UsageError(f"{text} is an abstract socket, open to every user. Give a file path.")
        if len(os.fsencode(path)) > MAX_IPC_PATH_BYTES:
            raise UsageError(
                f"the path in {text} is over {MAX_IPC_PATH_BYTES} bytes, the most that a socket "
                "path can hold. Choose a shorter one."
            )
        return text
    match = _TCP.fullmatch(text)
    if not match or int(match["port"]) > 65535:
        raise UsageError(f"{text!r} is not an address. Write tcp://HOST:PORT or ipc://PATH.")
    host = "127.0.0.1" if match["host"] == "localhost" else match["host"]
    return f"tcp://{host}:{match['port']}"


def is_local(address: str) -> bool:
    """Whether only this machine can reach an address that `parse_address` returned."""
    if address.startswith("ipc://"):
        return True
    host = address.removeprefix("tcp://").rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
