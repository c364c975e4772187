"""`python -m rollpool.local MODEL`"""

import asyncio
import json
import os
import socket
import sys
import threading
import time

import click

from rollpool.local.launch import KEY_VARIABLE, require_extra
from rollpool_protocol.errors import UsageError


@click.command()
@click.argument("model")
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="There is no authentication, so go beyond loopback only on a private network.",
)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: any free one.")
@click.option(
    "--max-batch",
    type=click.IntRange(min=1),
    default=32,
    show_default=True,
    help="Requests that generate at once; the rest queue.",
)
@click.option(
    "--max-model-len",
    type=click.IntRange(min=2),
    help="Tokens of prompt and reply together. Default and most: the model's own window.",
)
@click.option("--parent", type=int, hidden=True, help="Report in JSON, and end with this process.")
def main(
    model: str, host: str, port: int, max_batch: int, max_model_len: int | None, parent: int | None
) -> None:
    """Serve MODEL, a Hugging Face name or a folder. Prints its URL when ready."""
    if parent is not None:
        threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    key = os.environ.pop(KEY_VARIABLE, "")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["HF_HUB_DISABLE_UPDATE_CHECK"] = "1"

    # Keep standard output for the one line below: whatever a library prints goes to standard error.
    out = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    try:
        require_extra()
        listener = _listen(host, port)
        print(f"Loading {model}", file=sys.stderr)
        # Imported late: they take seconds, and read the environment set above.
        from rollpool.local.engine import Engine
        from rollpool.local.loading import load
        from rollpool.local.server import Server

        network, prompter = load(model, max_model_len)
    except UsageError as error:
        if parent is None:
            print(f"Error: {error}", file=sys.stderr)
        else:
            print(json.dumps({"error": str(error)}), file=out)
        sys.exit(2)

    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
    with Engine(network, max_batch=max_batch) as engine:
        print(f"Serving {model} on {network.placement}", file=sys.stderr)
        # Connections that come before the loop runs wait in the listener's backlog.
        print(url if parent is None else json.dumps({"url": url}), file=out)
        asyncio.run(Server(model, engine, prompter, key).serve(listener))


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise UsageError(
            f"cannot listen on {host}, port {port}: {error.strerror}. "
            "Leave out --port to take any free one."
        ) from None


def _exit_with(parent: int) -> None:
    # Not the end of a pipe: the parent's forks, such as a data loader's, would hold that open.
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


if __name__ == "__main__":
    main(prog_name="python -m rollpool.local")
