"""The `show` command: a run's account in the terminal, as a page, or as JSON."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from attrs import asdict

from agentfsm.cli.diagram import definition
from agentfsm.cli.errors import refuse
from agentfsm.cli.output import AsJson, effect_data, labelled, notice_lines, say_json, say_paragraphs, table
from agentfsm.cli.runs import is_resumable, run_data
from agentfsm.cli.stores import DEFAULT_STORE, Place, RunId, command, full_id, opened
from agentfsm.machine.account import Account, Attempt
from agentfsm.machine.text import counted, moment
from agentfsm.store import operations
from agentfsm.store.protocol import StoredRun, Transaction
lazy from agentfsm.diagram import account_page


def show(
    id: RunId,
    html: Annotated[bool, typer.Option("--html", help="Print a page with its path, timeline and effects.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the page here.")] = None,
    phases: Annotated[str | None, typer.Option(metavar="FILE.py:NAME", help="Draw these phases on the page.")] = None,
    place: Place = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """Show a run's steps and writes, and how it ended."""
    if as_json and (html or output):
        refuse("Give either --json or --html.")
    with opened(place) as store, store.transaction(write=False) as tx:
        run = tx.run(full_id(tx, id, to_change=False))
        if run is None:
            refuse(f"There is no run {id!r}. To list them: {command(place, 'runs')}")
        account, data = _account(tx, run, place), run_data(tx, run)
    if html or output:
        _write_page(account, phases, output)
    elif as_json:
        effects, records = list(map(effect_data, account.effects)), list(map(asdict, account.records))
        say_json({**data, "effects": effects, "records": records})
    else:
        attempts = account.attempts
        say_paragraphs(
            [account.title, account.why],
            *map(notice_lines, account.notices),
            labelled(account.facts, account.next_commands),
            table(["WRITE", "STATUS", "KEY"], account.writes),
            *map(notice_lines, account.looked_up),
            *([attempt.title] * (len(attempts) > 1) + _history(attempt) for attempt in attempts),
        )


def _account(tx: Transaction, run: StoredRun, place: str) -> Account:
    spent, tokens = run.spending, run.spending.usage.total_tokens
    facts = {
        "Phase": run.phase,
        "Conversation": run.conversation,
        "Began": moment(run.created_at),
        "Attempts": run.attempt if run.attempt > 1 else None,
        "Used": f"{counted(spent.turns, 'turn')}, {counted(spent.tool_calls, 'tool call')}, "
        f"{'unknown tokens' if tokens is None else counted(tokens, 'token')}, {spent.seconds:.2f} s",
    }
    return Account(
        run_id=run.id,
        state=run.state,
        stop_reason=run.stop_reason,
        records=tx.journal(run.id),
        effects=[operations.as_reviewed(tx, effect) for effect in tx.effects_of(run.id)]
        + operations.holding_up(tx, run),
        questions=tx.questions_of(run.id),
        owner_lost=operations.has_lapsed(run, tx.now),
        resumable=is_resumable(tx, run),
        facts={label: fact for label, fact in facts.items() if fact is not None},
        command=partial(command, place),
    )


def _history(attempt: Attempt) -> list[str]:
    rows = (
        [f"{e.at:.2f} s", e.name, e.kind, e.child, None if e.seconds is None else f"{e.seconds:.2f} s", e.result]
        for e in attempt.entries
    )
    return table(["AT", "WHAT", "KIND", "IN CHILD", "TOOK", "RESULT"], rows)


def _write_page(account: Account, phases: str | None, output: Path | None) -> None:
    if output is None and sys.stdout.isatty():
        refuse("A page can't be shown in a terminal. Add --output run.html, and open that.")
    try:
        page = account_page(account, None if phases is None else definition(phases)).encode()
        output.write_bytes(page) if output else typer.echo(page, nl=False)
    except (ValueError, OSError) as error:
        refuse(error)
