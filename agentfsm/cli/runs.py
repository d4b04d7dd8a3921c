"""The `runs`, `show`, `cancel` and `prune` commands."""

import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import typer
from attrs import asdict

from agentfsm.cli import values
from agentfsm.cli.diagram import definition
from agentfsm.cli.errors import refuse
from agentfsm.cli.output import AsJson, ago, count, effect_data, moment, say, say_json, table, write_of
from agentfsm.cli.progress import is_news
from agentfsm.cli.stores import DEFAULT_STORE, Place, RunId, command, full_id, opened
from agentfsm.machine.effects import Effect
from agentfsm.machine.records import Record
from agentfsm.machine.run import ENDS, RunState
from agentfsm.machine.step import OPEN_STATUSES, EffectStatus
from agentfsm.store import operations
from agentfsm.store.protocol import Store, StoredRun, Transaction

_POLL = 0.02
_ALL = 2**62
_PRUNED_AT_ONCE = 2000
_NOT_YET = "This store has no run {!r} yet. If one starts with that id, it is cancelled at once."


def runs(
    state: Annotated[RunState | None, typer.Option(metavar="STATE", help="Only those in it, such as failed.")] = None,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, metavar="N", help="The most to list.")] = 20,
    place: Place = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """List runs, the newest first."""
    with opened(place) as store, store.transaction(write=False) as tx:
        found, now = tx.runs(state=state and state.value, limit=min(limit + 1, _ALL)), tx.now
        if as_json:
            return say_json([_run_data(tx, run) for run in found[:limit]])
    rows = (
        [r.id, _state(r, now), r.stop_reason, r.phase, r.spending.turns, ago(r.created_at, now), r.conversation]
        for r in found[:limit]
    )
    lines = table(["ID", "STATE", "REASON", "PHASE", "TURNS", "BEGAN", "CONVERSATION"], rows)
    if len(found) > limit:
        typer.echo(f"These are the newest {limit:,}. For more, raise --limit.", err=True)
    return say(*lines or [f"No run is {state}." if state else "There are no runs."])


def _state(run: StoredRun, now: float) -> str:
    return f"{run.state} (owner lost)" if operations.has_lapsed(run, now) else run.state


def _is_resumable(tx: Transaction, run: StoredRun) -> bool:
    if operations.has_lapsed(run, tx.now):
        return not run.final and tx.cancels([run.id]).get(run.id) is not False
    return operations.is_resumable(run)


def _run_data(tx: Transaction, run: StoredRun) -> dict[str, Any]:
    return {
        **{name: getattr(run, name) for name in ("id", "state", "stop_reason", "phase", "conversation", "attempt")},
        "owner_lost": operations.has_lapsed(run, tx.now),
        "resumable": _is_resumable(tx, run),
        "turns": run.spending.turns,
        "usage": asdict(run.spending.usage),
        "seconds": run.spending.seconds,
        "created_at": run.created_at,
        "updated_at": run.updated_at,
    }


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
        records, data, summary = tx.journal(run.id), _run_data(tx, run), _summary(tx, run)
        effects = [operations.as_reviewed(tx, effect) for effect in tx.effects_of(run.id)]
    if html or output:
        _write_page(run.id, records, effects, phases, output)
    elif as_json:
        effects_data = [effect_data(effect) for effect in effects]
        say_json({**data, "effects": effects_data, "records": [asdict(each) for each in records]})
    else:
        writes = table(["WRITE", "STATUS", "KEY"], ([write_of(e), e.status, e.idempotency_key] for e in effects))
        if any(effect.status is EffectStatus.UNCERTAIN for effect in effects):
            writes += ["", f"To settle what is uncertain: {command(place, 'review')}"]
        sections = [summary, _history(records, run), writes]
        say(*[line for section in sections if section for line in ("", *section)][1:])


def _summary(tx: Transaction, run: StoredRun) -> list[str]:
    now, spent, tokens = tx.now, run.spending, run.spending.usage.total_tokens
    facts = {
        "State": _state(run, now),
        "Stop reason": run.stop_reason,
        "Phase": run.phase,
        "Conversation": run.conversation,
        "Began": f"{moment(run.created_at)} ({ago(run.created_at, now)})",
        "Attempts": run.attempt if run.attempt > 1 else None,
        "Used": f"{count(spent.turns, 'turn')}, {count(spent.tool_calls, 'tool call')}, "
        f"{'unknown tokens' if tokens is None else count(tokens, 'token')}, {spent.seconds:.2f} s",
        "Resumable": "yes" if _is_resumable(tx, run) else None,
    }
    return [f"Run {run.id}", *(f"  {name:<13}{value}" for name, value in facts.items() if value is not None)]


def _history(records: list[Record], run: StoredRun) -> list[str]:
    """A line for each step, for each verdict, and for each stop."""
    steps = defaultdict(list)
    for record in records:
        if record.by is None:
            steps[record.step_id].append(record)
    rows = []
    for record in records:
        name, kind, took = record.tool_name, None, None
        if record.by is not None:
            result = f"{record.effect_status} by {record.by}, {moment(record.at)}"
        elif record.step_id is not None and steps[record.step_id][0] is record:
            kind, (result, took) = record.kind, _course(steps[record.step_id])
        elif record.step_id is None and (is_news(record) or record.trigger == "resume"):
            name = record.machine if record.run_id == run.id else f"child {record.machine}"
            result = f"{record.dest} ({record.trigger})"
        else:
            continue
        rows.append([f"{max(0.0, record.at - run.created_at):.2f} s", name, kind, result, took])
    return table(["AT", "WHAT", "KIND", "RESULT", "TOOK"], rows)


def _course(step: list[Record]) -> tuple[str, str | None]:
    """What became of a step, and how long it ran."""
    starts = [record for record in step if record.trigger == "start"]
    ends = [record for record in step if record.dest not in OPEN_STATUSES]
    result = " -> ".join("replayed" if record.trigger == "replay" else record.dest for record in ends or step[-1:])
    return result, f"{ends[0].at - starts[0].at:.2f} s" if starts and ends else None


def _write_page(id: str, records: list[Record], effects: list[Effect], phases: str | None, output: Path | None) -> None:
    from agentfsm.diagram import run_page

    if output is None and sys.stdout.isatty():
        refuse("A page can't be shown in a terminal. Add --output run.html, and open that.")
    try:
        page = run_page(records, effects, run_id=id, phases=None if phases is None else definition(phases)).encode()
        output.write_bytes(page) if output else typer.echo(page, nl=False)
    except (ValueError, OSError) as error:
        refuse(error)


def cancel(
    id: RunId,
    wait: Annotated[bool, typer.Option("--wait", help="Return only once the run has ended.")] = False,
    resumable: Annotated[bool, typer.Option("--resumable", help="Allow it to be resumed.")] = False,
    place: Place = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """Cancel a run in another process, or as soon as it starts."""
    with opened(place) as store:
        with store.transaction(durable=True) as tx:
            id = full_id(tx, id, to_change=True)
            run = operations.request_cancel(tx, id, resumable=resumable)
        was_live = run is not None and run.owner is not None
        if wait and was_live:
            run = _ended(store, id)
        if wait and run is None:
            refuse(f"{_NOT_YET.format(id)} There is nothing to wait for.")
        if as_json:
            with store.transaction(write=False) as tx:
                say_json({"id": id, "state": None} if run is None else _run_data(tx, run))
            return
    if run is None:
        say(_NOT_YET.format(id))
    elif run.state not in ENDS:
        say(f"Run {id} has been told to stop.")
    else:
        final = " It can't be resumed." if run.final else ""
        say(f"Run {id} {'has' if was_live else 'had already'} ended: {run.state}.{final}")
        if run.state == "effect_uncertain":
            say(f"To settle what is uncertain: {command(place, 'review')}")


def _ended(store: Store, run_id: str) -> StoredRun | None:
    while True:
        with store.transaction(write=False) as tx:
            run, now = tx.run(run_id), tx.now
        if run is None or run.owner is None:
            return run
        if operations.has_lapsed(run, now):
            _reap(store, run_id)
        time.sleep(_POLL)


def _reap(store: Store, run_id: str) -> None:
    with store.transaction() as tx:
        run = tx.run(run_id)
        if run is not None and operations.has_lapsed(run, tx.now):
            operations.reap(tx, run)


def prune(
    older_than: Annotated[Any, typer.Option(parser=values.age, metavar="TIME", help="Such as 12h or 7d.")] = "30d",
    place: Place = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """Remove old runs, but nothing unresolved."""
    with opened(place) as store:
        with store.transaction(write=False) as tx:
            before = tx.now - older_than
            owned = [run for state in RunState if state not in ENDS for run in tx.runs(state=state.value, limit=_ALL)]
        # A run that crashed has an owner, and so is kept, until someone ends it.
        for run in owned:
            if run.lease_until < before:
                _reap(store, run.id)
        removed = 0
        while True:  # In parts, because live runs need the file for their writes and leases.
            with store.transaction() as tx:
                pruned = tx.prune(before, limit=_PRUNED_AT_ONCE)
            if not any(pruned):
                break
            removed += pruned.runs
            time.sleep(_POLL)
    say_json({"removed": removed}) if as_json else say(f"Removed {count(removed, 'run')}.")
