"""The `agentfsm` command."""

import typer

from agentfsm.cli import check, diagram, review, run, runs, show

app = typer.Typer(
    help="Run, stop, review and draw agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (run.run, run.resume, runs.runs, show.show, runs.cancel, review.review, review.resolve, runs.prune):
    app.command()(command)
app.command()(diagram.diagram)
app.command()(diagram.diff)
app.command()(check.check)


def main() -> None:
    app()
