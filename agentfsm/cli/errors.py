"""How the command reports input that it can't use."""

from typing import NoReturn

import typer

from agentfsm.machine.text import printable

BAD_INPUT = 2


def refuse(message: object) -> NoReturn:
    typer.echo("agentfsm: " + "\n".join(map(printable, str(message).splitlines())), err=True)
    raise typer.Exit(BAD_INPUT)
