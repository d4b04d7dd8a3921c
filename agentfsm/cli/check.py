"""The `check` command."""

from typing import Annotated

import typer

from agentfsm.cli.diagram import find
from agentfsm.cli.errors import refuse
lazy from agentfsm import testing


def check(
    target: Annotated[
        str, typer.Argument(help="run, step, a JSON export, or FILE.py:NAME of a machine or Spec.")
    ] = "run",
    bound: Annotated[int, typer.Option(min=1, help="The most configurations to search.")] = 100_000,
) -> None:
    """Search a machine for dead ends, rows never taken and broken invariants.

    Exits with 1 if there is one, and prints a shortest path to it.
    """
    subject = find(target, callbacks=True)
    try:
        typer.echo(testing.check(subject, bound=bound))
    except testing.CheckFailed as failure:
        typer.echo(failure.report)
        raise typer.Exit(1) from None
    except TypeError as error:
        refuse(f"{target}: {error}")
