"""The flags of `rollpool serve`, most of which are those of `run`."""

import copy
from typing import Any

import click

from rollpool.cli.flags.configurable import Configurable
from rollpool.cli.flags.run_options import run_options

# These flags belong to a run that ends and has a folder, so `serve` fixes their values.
_RUN_ONLY: dict[str, Any] = {
    "rollouts": 1,
    "requests_per_minute": None,
    "token_budget": None,
    "out": None,
    "rerun_errors": False,
    "accept_changes": False,
    "http": None,  # The live page. This command has a flag of that name for its callers.
}


def _shared(parameter: click.Parameter) -> click.Parameter:
    if parameter.name == "model" and isinstance(parameter, click.Option):
        parameter = copy.copy(parameter)
        parameter.required, parameter.help = False, "The model, where a caller names none."
    return parameter


@click.command(
    cls=Configurable,
    params=[_shared(each) for each in run_options.params if each.name not in _RUN_ONLY],
)
@click.option(
    "--http",
    metavar="HOST:PORT",
    help="Serve the task app. PORT alone means loopback, and 0 picks a free one.",
)
@click.option("--zmq", metavar="ADDRESS", help="Serve verifiers' env-server protocol.")
@click.option(
    "--allow-url",
    "allowed",
    multiple=True,
    metavar="URL",
    help="A model server that callers may name, besides --base-url. May be repeated.",
)
@click.option(
    "--allow-origin",
    "origins",
    multiple=True,
    metavar="ORIGIN",
    help="A site whose pages may call --http from a browser (CORS). May be repeated.",
)
def serve(
    http: str | None,
    zmq: str | None,
    allowed: tuple[str, ...],
    origins: tuple[str, ...],
    **flags: Any,
) -> None:
    """Let other programs play a taskset on a pool, until interrupted.

    Each address is printed once it is ready. Callers of --http need the key that is in
    ENVIRONMENT_API_KEY.
    """
    if http is None and zmq is None:
        raise click.UsageError("say where to serve: --http HOST:PORT, --zmq ADDRESS or both.")
    if origins and http is None:
        raise click.UsageError("--allow-origin goes with --http.")
    from rollpool.cli.commands.serve.execute import execute
    from rollpool.cli.flags.run_flags import Flags

    execute(Flags(**flags | _RUN_ONLY), http, zmq, allowed, origins)
