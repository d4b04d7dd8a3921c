"""The `pause`, `questions` and `answer` commands."""

from functools import partial
from typing import Annotated

import typer

import agentfsm as fsm
from agentfsm.cli.errors import refuse
from agentfsm.cli.output import WAITING, AsJson, Check, notice_lines, question_data, say, say_json, say_paragraphs
from agentfsm.cli.runs import Wait, await_end, run_data
from agentfsm.cli.stores import DEFAULT_STORE, Place, RunId, checked, command, full_id, only, opened
from agentfsm.machine.account import asking, resume_command
from agentfsm.machine.text import counted
from agentfsm.store import operations


def pause(
    id: RunId,
    wait: Wait = False,
    place: Place = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """Pause a run in another process, once its steps in flight have finished."""
    with opened(place) as store:
        with store.transaction(write=False) as tx:
            id = full_id(tx, id, to_change=True)
        asked = fsm.pause(id, store=store)
        if asked and wait:
            await_end(store, id)
        with store.transaction(write=False) as tx:
            if (run := tx.run(id)) is None:
                refuse(f"There is no run {id!r}. To list them: {command(place, 'runs')}")
            data = run_data(tx, run)
    if as_json:
        say_json(data)
    elif not asked:
        say(f"No process is running {id}, so nothing has changed. See: {command(place, 'show', id)}")
    else:
        say(f"Run {id} has been told to pause." if run.owner else f"Run {id} has ended: {run.state}.")


def questions(check: Check = False, place: Place = DEFAULT_STORE, as_json: AsJson = False) -> None:
    """List the approvals and questions that await an answer."""
    with opened(place) as store:
        found = fsm.questions(store)
    if as_json:
        say_json([question_data(question) for question in found])
    elif not found:
        say("Nothing awaits an answer.")
    else:
        notices = (asking(question, partial(command, place)) for question in found)
        say_paragraphs([f"{counted(len(found), 'question')} to answer."], *map(notice_lines, notices))
    if check and found:
        raise typer.Exit(WAITING)


def answer(
    id: Annotated[str, typer.Argument(metavar="ID", help="The question's id, or the start of it.")],
    yes: Annotated[bool, typer.Option("--yes", help="Approve the write.")] = False,
    no: Annotated[bool, typer.Option("--no", help="Refuse it.")] = False,
    text: Annotated[str | None, typer.Option(metavar="TEXT", help="The answer to a tool's question.")] = None,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="Why. The agent is told it with --no.")] = None,
    place: Place = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """Answer a question, whether its run is live, paused or dead."""
    if yes + no + (text is not None) != 1:
        refuse("Give one of --yes, --no and --text.")
    id, reason = checked("ID", id.strip().lower()), checked("--reason", reason) if reason else None
    with opened(place) as store:
        with store.transaction(write=False) as tx:
            question = tx.question(only([each.id for each in tx.open_questions() if each.id.startswith(id)], id))
        if question is None:
            refuse(f"No open question has an id that starts with {id!r}. See: {command(place, 'questions')}")
        if question.approval and text is not None:
            refuse(f"{question.title} awaits an approval. Give --yes or --no.")
        if not fsm.answer(question.id, yes if text is None else text, store=store, reason=reason):
            refuse(f"The question about {question.title} has been answered or closed already. Nothing has changed.")
        with store.transaction(write=False) as tx:
            run = tx.run(question.run_id)
            idle = run is not None and (operations.is_resumable(run) or operations.has_lapsed(run, tx.now))
    if as_json:
        return say_json({**question_data(question), "awaits_resume": idle})
    verdict = "answered" if not question.approval else "approved" if yes else "refused"
    to_resume = resume_command(question.run_id, partial(command, place))
    next_step = f"Its run gets this when it is resumed: {to_resume}" if idle else "Its run goes on."
    return say(f"{question.title} is {verdict}. {next_step}")
