"""The flags of `rollpool run`. Other commands borrow them, and they are a config file's keys."""

from pathlib import Path

import click

from rollpool.cli.flags import http, options
from rollpool.cli.flags.options import pairs_option

_COUNT = click.IntRange(1)


@click.command("run")
@click.argument("taskset")
@click.option("--model", required=True, metavar="NAME", help="The model's name on its server.")
@click.option(
    "--base-url",
    multiple=True,
    metavar="URL",
    help="The model server. May be repeated.  "
    "[default: $OPENAI_BASE_URL, or $ANTHROPIC_BASE_URL with --agent api=anthropic]",
)
@click.option("--local", is_flag=True, help="Serve the Hugging Face model NAME on this machine.")
@click.option(
    "--api-key-env",
    metavar="NAME",
    help="The variable that holds the key.  [default: OPENAI_API_KEY, or ANTHROPIC_API_KEY]",
)
@pairs_option("--header", "headers", "NAME=VALUE", "Send a header. ${VARIABLE} is filled in.")
@pairs_option("--sampling", "sampling", "KEY=VALUE", "A request parameter, such as temperature=0.")
@click.option("-n", "--tasks", type=_COUNT, metavar="N", help="Take the first N tasks.")
@click.option(
    "-r", "--rollouts", type=_COUNT, default=1, metavar="N", help="Rollouts of each task."
)
@pairs_option(
    "--set",
    "settings",
    "FIELD=VALUE",
    "A setting of the taskset, or where.FIELD, shuffle, skip, take or system_prompt.",
)
@click.option("--max-turns", type=_COUNT, metavar="N", help="Most model calls in a rollout.")
@click.option("--max-tokens", type=_COUNT, metavar="N", help="Most tokens in one reply.")
@click.option("--tokens", is_flag=True, help="Record the server's token ids and logprobs.")
@click.option(
    "--harness",
    metavar="NAME",
    help="tools, bash, codex, opencode, claude-code, mini-swe-agent (an agent takes @VERSION), "
    "file.py:Class or module:Class.  [default: tools]",
)
@click.option("--command", metavar="'PROGRAM ARGS'", help="Run this agent program as the harness.")
@click.option("--acp", is_flag=True, help="The program speaks the Agent Client Protocol.")
@click.option(
    "--file",
    "files",
    multiple=True,
    metavar="PATH",
    help="Send this file or folder with the program. May be repeated.",
)
@click.option("--skill", "skills", multiple=True, metavar="DIR", help="Give the agent a skill.")
@click.option(
    "--runtime",
    metavar="NAME",
    help="bubblewrap, docker, apptainer, modal, daytona, file.py:Class, module:Class, or "
    "subprocess for no sandbox. --command needs it.  [default: bubblewrap]",
)
@pairs_option("--sandbox", "sandbox", "FIELD=VALUE", "Such as network=closed or memory_bytes=2GiB.")
@pairs_option(
    "--agent",
    "others",
    "FIELD=VALUE",
    "Another field of the agent: adaptive_concurrency, api, max_input_tokens, max_output_tokens, "
    "max_total_tokens, media_markers, policy_version, replay, session_header, tokens or "
    "train_helpers.",
)
@pairs_option(
    "--timeout",
    "timeouts",
    "STAGE=SECONDS",
    "For setup, rollout, finalize, scoring, tool or model.",
)
@pairs_option("--retry", "retries", "KIND=N", "Try a rollout again after an error of this kind.")
@pairs_option("--limit", "limits", "NAME=VALUE", "Change a limit, such as task_bytes=64MiB.")
@click.option(
    "--concurrency",
    type=_COUNT,
    metavar="N",
    help="Most rollouts in flight.  [default: as many as the model servers have room for]",
)
@click.option(
    "--requests-per-minute",
    type=options.Number(0, min_open=True),
    metavar="N",
    help="Pace model calls.",
)
@click.option("--token-budget", type=_COUNT, metavar="N", help="Stop after using this many tokens.")
@options.workers_option
@options.capacity_option
@options.memory_limit_option
@options.label_option
@options.resource_option
@click.option("--broker", type=options.address, help="Use this broker's workers instead.")
@options.key_option
@click.option(
    "--priority",
    type=options.Number(0, min_open=True),
    default=1.0,
    metavar="WEIGHT",
    help="This run's share of a full pool.  [default: 1]",
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="The run's folder. If it has traces, finish what is missing.  [default: under runs/]",
)
@http.option("a live page of the run")
@click.option("--rerun-errors", is_flag=True, help="Also run again the folder's failed rollouts.")
@click.option("--accept-changes", is_flag=True, help="Continue a folder made with other settings.")
def run_options() -> None:
    """A command that only holds the flags, and converts their values. It is never invoked."""
