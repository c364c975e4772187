"""`rollpool bench`."""

import click


@click.group()
def bench() -> None:
    """Measure a pool on this machine."""
