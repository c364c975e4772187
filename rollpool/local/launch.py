"""Running the model server: here, or in a child process that keeps torch out of the caller's."""

import asyncio
import importlib.util
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from rollpool_protocol.errors import UsageError
from rollpool_worker.process.channel import ChannelClosed
from rollpool_worker.process.child import describe_exit, start_module
from rollpool_worker.process.parent import Parent, exit_now

MAX_BATCH = 32


@contextmanager
def local_server(model: str, key: str = "") -> Iterator[str]:
    """Serve `model`, a Hugging Face name or a folder, and yield the base URL once it is ready.

    The server ends with the block, or with this process however that ends. Whoever has `key` may
    change its weights.
    """
    _require_extra()
    with closing(start_module(__name__, os.fspath(model), key, shows_stdout=True)) as child:
        try:
            report: dict[str, str] = child.channel.receive()  # A download can take hours.
        except ChannelClosed:
            raise UsageError(
                f"the model server {describe_exit(child.wait())} while loading {model!r}. See its "
                "output above; if there is none it probably ran out of memory, so try a smaller "
                "model."
            ) from None
        if "error" in report:
            raise UsageError(report["error"])
        yield report["url"]


def main(parent: Parent, model: str, key: str) -> None:
    parent.watch(lambda _: exit_now(1))
    try:
        serve(model, lambda url: parent.send({"url": url}), key=key)
    except UsageError as error:
        parent.send({"error": str(error)})


def serve(
    model: str,
    on_ready: Callable[[str], None],
    host: str = "127.0.0.1",
    port: int = 0,
    max_batch: int = MAX_BATCH,
    max_model_len: int | None = None,
    key: str = "",
) -> None:
    """Load the model, give its base URL to `on_ready`, and serve until SIGINT or SIGTERM."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["HF_HUB_DISABLE_UPDATE_CHECK"] = "1"
    _require_extra()
    listener = _listen(host, port)
    print(f"Loading {model}", file=sys.stderr)
    # Imported late: they take seconds, and read the environment set above.
    from rollpool.local.engine import Engine
    from rollpool.local.loading import load
    from rollpool.local.server import ModelServer
    from rollpool.web.listening import url_of

    network, prompter = load(model, max_model_len)
    with Engine(network, max_batch=max_batch) as engine:
        print(f"Serving {model} on {network.device_name}", file=sys.stderr)
        on_ready(f"{url_of(listener, host)}/v1")  # Early connections wait in the backlog.
        asyncio.run(ModelServer(model, engine, prompter, key).serve(listener))


def _require_extra() -> None:
    """Raise unless the server's dependencies are installed. Imports none of them."""
    missing = [name for name in ("torch", "transformers") if not importlib.util.find_spec(name)]
    if missing:
        raise UsageError(
            f"serving a model on this machine needs {' and '.join(missing)}. Install the extra "
            "'local': run `pip install 'rollpool[local]'`."
        )


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise UsageError(
            f"cannot listen on {host}, port {port}: {error.strerror}. "
            "Leave out --port to take any free one."
        ) from None
