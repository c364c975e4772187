"""The only ways out of a closed network: forwarded ports, and a proxy that obeys the lists.

The worker accepts on sockets that listen inside the sandbox, so no relay runs in there.
"""

import asyncio
import contextlib
import ipaddress
import os
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from rollpool_episode.api.sandbox import Rule, Sandbox, parse_rule
from rollpool_episode.errors import InfrastructureError
from rollpool_worker.runtimes.init_channel import InitChannel

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Dial = Callable[[Streams], Awaitable[Streams]]
_MOST_CONNECTIONS = 256
_CONNECT_S, _LINGER_S = 30, 5
_HOP_HEADERS = (b"proxy-", b"connection:", b"keep-alive:", b"host:")


class Policy:
    """A sandbox's `allow` and `block` lists."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._allow = [parse_rule(rule) for rule in sandbox.allow or ("*",)]
        self._block = [parse_rule(rule) for rule in sandbox.block]

    def may_look_up(self, host: str, port: int) -> bool:
        """Whether `host` may be resolved. Even a look-up carries data out of the sandbox."""
        try:
            return self.permits(host, ipaddress.ip_address(host), port)
        except ValueError:
            return any(_matches(rule, host, None, port) for rule in self._allow) and not any(
                _matches(rule, host, None, port) for rule in self._block
            )

    def permits(self, host: str, address: Address, port: int) -> bool:
        """Whether an address may be dialled. No wildcard allows a local or private one."""
        address = getattr(address, "ipv4_mapped", None) or address
        if any(_matches(rule, host, address, port) for rule in self._block):
            return False
        return not address.is_unspecified and any(
            _matches(rule, host, address, port) and (address.is_global or "*" not in str(rule.host))
            for rule in self._allow
        )


def _matches(rule: Rule, host: str, address: Address | None, port: int) -> bool:
    if rule.port not in (None, port):
        return False
    if not isinstance(rule.host, str):
        return address is not None and address in rule.host
    return host.endswith(rule.host[1:]) if rule.host.startswith("*") else host == rule.host


class _Refused(Exception):
    def __init__(self, status: str, why: str) -> None:
        body = f"{why}\n".encode(errors="replace")
        head = f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        self.reply = head.encode() + body


class Gateway:
    """The forwarded ports and the proxy of one sandbox."""

    def __init__(self, channel: InitChannel) -> None:
        self._channel = channel
        self._forwarded: dict[int, int] = {}
        self._exposed: dict[int, int] = {}  # By port, a descriptor of the folder of its socket.
        self._servers: list[asyncio.Server] = []
        self._connections: set[asyncio.Task[None]] = set()

    async def forward(self, port: int) -> int:
        """Return a port in the sandbox that leads to `port` on the worker's loopback."""
        if port not in self._forwarded:
            self._forwarded[port] = await self._serve(
                lambda _: asyncio.open_connection("127.0.0.1", port)
            )
        return self._forwarded[port]

    async def expose(self, port: int, folder: Path) -> str:
        """Return the path of a socket in `folder` that leads to `port` in the sandbox."""

        async def dial(_: Streams) -> Streams:
            return await asyncio.open_connection(sock=await self._connect_inside(port))

        if is_new := port not in self._exposed:
            self._exposed[port] = os.open(folder, os.O_RDONLY)
        path = f"/proc/self/fd/{self._exposed[port]}/port-{port}"  # The real one may be too long.
        if is_new:
            (listener := socket.socket(socket.AF_UNIX)).bind(path)
            await self._accept(listener, dial)
        return path

    async def open_proxy(self, policy: Policy) -> dict[str, str]:
        """Start the proxy, and return the variables that lead programs to it."""
        url = f"http://127.0.0.1:{await self._serve(partial(_dial_as_asked, policy))}"
        names = {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1,localhost,::1"}
        return names | {name.upper(): value for name, value in names.items()}

    def close(self) -> None:
        for server in self._servers:
            server.close()
        for connection in self._connections:
            connection.cancel()
        while self._exposed:
            os.close(self._exposed.popitem()[1])

    async def _connect_inside(self, port: int) -> socket.socket:
        with await self._channel.new_socket() as inside:
            inside.setblocking(False)
            await asyncio.get_running_loop().sock_connect(inside, ("127.0.0.1", port))
            return inside.dup()

    async def _serve(self, dial: Dial) -> int:
        (listener := await self._channel.new_socket()).bind(("127.0.0.1", 0))
        port: int = listener.getsockname()[1]
        await self._accept(listener, dial)
        return port

    async def _accept(self, listener: socket.socket, dial: Dial) -> None:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            if len(self._connections) >= _MOST_CONNECTIONS or self._channel.closed:
                writer.transport.abort()
                return
            connection = asyncio.create_task(_relay((reader, writer), dial))
            self._connections.add(connection)
            connection.add_done_callback(self._connections.discard)
            connection.add_done_callback(lambda _: writer.transport.abort())

        self._servers.append(await asyncio.start_server(accept, sock=listener, backlog=1024))


async def _relay(inside: Streams, dial: Dial) -> None:
    lost = OSError, EOFError, RuntimeError, asyncio.LimitOverrunError, InfrastructureError
    with contextlib.suppress(*lost):
        try:
            outside = await dial(inside)
        except _Refused as refusal:
            inside[1].write(refusal.reply)
            inside[1].write_eof()
            async with asyncio.timeout(_LINGER_S):  # Closing on unread data would reset the reply.
                while await inside[0].read(1 << 18):
                    pass
        else:
            sending = asyncio.create_task(_copy_stream(inside[0], outside[1]))
            try:
                await _copy_stream(outside[0], inside[1])
            finally:
                sending.cancel()
                outside[1].transport.abort()
        inside[1].close()
        await inside[1].wait_closed()


async def _copy_stream(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    try:
        while data := await source.read(1 << 18):
            target.write(data)
            await target.drain()
        target.write_eof()
    except (OSError, RuntimeError):  # uvloop raises the latter for a closed connection.
        target.transport.abort()


async def _dial_as_asked(policy: Policy, inside: Streams) -> Streams:
    first, *headers = (await inside[0].readuntil(b"\r\n\r\n"))[:-4].split(b"\r\n")
    try:
        method, target, version = first.decode("ascii").split(" ")
        url = urlsplit(f"//{target}" if method == "CONNECT" else target)
        host, port = (url.hostname or "").removesuffix("."), url.port or 80
        if not host.isprintable() or not host or url.scheme not in ("", "http"):
            raise ValueError
    except ValueError:
        raise _Refused("400 Bad Request", "this is a proxy for http:// and CONNECT") from None
    outside = await _connect(policy, host, port)
    if method == "CONNECT":
        inside[1].write(b"HTTP/1.1 200 Connection established\r\n\r\n")
    else:
        path = (url.path or "/") + (f"?{url.query}" if url.query else "")
        head = [f"{method} {path} {version}", f"Host: {url.netloc.rpartition('@')[2]}"]
        kept = [line for line in headers if not line.lower().startswith(_HOP_HEADERS)]
        outside[1].write(
            b"\r\n".join([*map(str.encode, head), *kept, b"Connection: close\r\n\r\n"])
        )
    return outside


async def _connect(policy: Policy, host: str, port: int) -> Streams:
    refusal = _Refused("403 Forbidden", f"the sandbox's network policy refuses {host}:{port}")
    if policy.may_look_up(host, port):
        unreachable = _Refused("502 Bad Gateway", f"{host}:{port} cannot be reached")
        try:
            async with asyncio.timeout(_CONNECT_S):
                loop = asyncio.get_running_loop()
                for *_, (address, *_) in await loop.getaddrinfo(
                    host, port, type=socket.SOCK_STREAM
                ):
                    # The address that was judged is the one dialled: no second look-up.
                    if policy.permits(host, ipaddress.ip_address(address), port):
                        refusal = unreachable
                        with contextlib.suppress(OSError):
                            return await asyncio.open_connection(str(address), port)
        except (OSError, ValueError):
            refusal = unreachable
    raise refusal
