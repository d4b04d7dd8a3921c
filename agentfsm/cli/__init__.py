"""The `agentfsm` command."""

from collections.abc import Callable

import typer

from agentfsm.cli import check, diagram, questions, reconcile, review, run, runs, show

app = typer.Typer(
    help="Run, stop, review and draw agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS: tuple[Callable[..., None], ...] = (
    *(run.run, run.resume, runs.runs, show.show, runs.cancel),
    *(questions.pause, questions.questions, questions.answer),
    *(review.review, reconcile.reconcile, review.resolve, runs.prune),
    *(diagram.diagram, diagram.diff, check.check),
)
for command in _COMMANDS:
    app.command()(command)


def main() -> None:
    app()
