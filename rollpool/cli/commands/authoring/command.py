"""The flags of `init`, `validate`, `debug` and `rescore`. Most are those of `run` itself."""

from pathlib import Path
from typing import Any

import click

from rollpool.cli.flags.configurable import (
    Configurable,
    ConfigurableForSeveral,
    RawFlagsCommand,
    raw_flags,
)
from rollpool.cli.flags.run_options import run_options

_ENVIRONMENT = ("settings", "runtime", "sandbox", "timeouts", "limits")
_HARNESS = ("harness", "command", "acp", "files", "skills", "max_turns", "others")
_MODEL = ("base_url", "local", "api_key_env", "headers", "sampling", "max_tokens", "tokens")


def _run_flags(*names: str) -> list[click.Parameter]:
    return [param for param in run_options.params if param.name in names]


_concurrency_option = click.option(
    "--concurrency",
    type=click.IntRange(1),
    default=16,
    show_default=True,
    metavar="N",
    help="Rollouts in flight.",
)


@click.command()
@click.argument("name")
@click.option("--tools", is_flag=True, help="Give the model a toolset.")
@click.option("--harness", is_flag=True, help="Add a harness of the package's own.")
@click.option("--repository", is_flag=True, help="Make a task that repairs a repository.")
def init(name: str, tools: bool, harness: bool, repository: bool) -> None:
    """Make an installable taskset package in the folder NAME."""
    from rollpool.cli.commands.authoring.init import create

    create(name, tools, harness, repository)


@click.command(
    cls=ConfigurableForSeveral, params=_run_flags("taskset", "tasks", "harness", *_ENVIRONMENT)
)
@_concurrency_option
@click.option(
    "--shortcuts",
    type=click.IntRange(0),
    default=3,
    show_default=True,
    metavar="N",
    help="Try the known shortcuts on the first N tasks.",
)
@click.pass_context
def validate(ctx: click.Context, /, shortcuts: int, **_: Any) -> None:
    """Check tasks without a model.

    Each must load and set up, its solution() must score 1, and an empty answer must not.
    In a sandbox, no known shortcut may be paid.
    """
    from rollpool.cli.commands.authoring.validate_debug import validate_all

    raise SystemExit(validate_all(raw_flags(ctx), shortcuts))


@click.command(cls=Configurable, params=_run_flags("taskset", *_ENVIRONMENT, *_HARNESS, *_MODEL))
@click.option("--model", metavar="NAME", help="Call this model.  [default: play the solution()]")
@click.option(
    "--task", type=click.IntRange(0), default=0, metavar="N", help="Its position, from 0."
)
@click.option(
    "--reply",
    "replies",
    multiple=True,
    metavar="TEXT",
    help="Stands in for the model's next reply: text, or a message as JSON. May be repeated.",
)
@click.option("--shell", is_flag=True, help="Play it yourself, with a shell in its runtime.")
@click.option(
    "--from",
    "traces",
    type=click.Path(exists=True, path_type=Path),
    metavar="PATH",
    help="Take up a stored trace, from a run folder or a file of traces.",
)
@click.option("--id", metavar="ID", help="Which trace.  [default: the first of --task]")
@click.option(
    "--at", type=click.IntRange(0), metavar="N", help="Keep N of its model calls.  [default: all]"
)
@click.pass_context
def debug(ctx: click.Context, /, **given: Any) -> None:
    """Play one task in this process, so that breakpoints work."""
    from rollpool.cli.commands.authoring.validate_debug import DebugFlags, debug_one

    own = DebugFlags(*(given[name] for name in DebugFlags._fields))
    raise SystemExit(debug_one(raw_flags(ctx)[0], own))


@click.command(
    cls=RawFlagsCommand, params=_run_flags(*_ENVIRONMENT, "harness", "command", "acp", "files")
)
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, path_type=Path))
@click.argument("taskset", required=False)
@_concurrency_option
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="A new folder for the results.  [default: DIR-rescored]",
)
@click.pass_context
def rescore(
    ctx: click.Context, /, folder: Path, concurrency: int, out: Path | None, **_: Any
) -> None:
    """Grade a run's traces again, and show what changed.

    It never calls the policy, and leaves DIR as it is. TASKSET and the flags default to the run's.
    """
    from rollpool.cli.commands.authoring.rescore import rescore_folder

    raise SystemExit(rescore_folder(folder, raw_flags(ctx)[0], concurrency, out))
