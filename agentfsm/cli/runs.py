"""The `runs`, `cancel` and `prune` commands."""

import time
from typing import Annotated, Any

import typer
from attrs import asdict

from agentfsm import RunState, Store
from agentfsm.cli import values
from agentfsm.cli.errors import refuse
from agentfsm.cli.output import AsJson, say, say_json, table
from agentfsm.cli.stores import DEFAULT_STORE, Place, RunId, checked, command, full_id, opened
from agentfsm.machine.run import ENDS
from agentfsm.machine.text import ago, counted
from agentfsm.store import operations, pruning
from agentfsm.store.protocol import ANY_RUN, RunFilter, StoredRun, Transaction

_POLL = 0.02
_ALL = 2**62
_NOT_YET = "This store has no run {!r} yet. If one starts with that id, it is cancelled at once."
Wait = Annotated[bool, typer.Option("--wait", help="Return only once the run has ended.")]
Age = Annotated[Any, typer.Option(parser=values.age, metavar="TIME", help="By when they began, such as 2h or 7d.")]


def runs(
    state: Annotated[
        RunState | None, typer.Option(case_sensitive=False, metavar="STATE", help="Only those in it, such as failed.")
    ] = None,
    conversation: Annotated[str | None, typer.Option(metavar="NAME", help="Only this conversation's.")] = None,
    subject: Annotated[str | None, typer.Option(metavar="TEXT", help="Only those with a write for it.")] = None,
    newer_than: Age = None,
    older_than: Age = None,
    owner_lost: Annotated[bool, typer.Option("--owner-lost", help="Only those whose process is silent.")] = False,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, metavar="N", help="The most to list.")] = 20,
    place: Place = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """List runs, the newest first."""
    with opened(place) as store, store.transaction(write=False) as tx:
        only = RunFilter(
            conversation=None if conversation is None else checked("--conversation", conversation),
            subject=None if subject is None else checked("--subject", subject.strip()),
            began_after=None if newer_than is None else tx.now - newer_than,
            began_before=None if older_than is None else tx.now - older_than,
            lapsed_by=tx.now if owner_lost else None,
        )
        found = tx.runs(state=state and state.value, only=only, limit=min(limit + 1, _ALL))
        if as_json:
            return say_json([run_data(tx, run) for run in found[:limit]])
        rows = [
            [r.id, _state(tx, r), r.stop_reason, r.phase, r.spending.turns, ago(r.created_at, tx.now), r.conversation]
            for r in found[:limit]
        ]
    lines = table(["ID", "STATE", "REASON", "PHASE", "TURNS", "BEGAN", "CONVERSATION"], rows)
    if len(found) > limit:
        typer.echo(f"These are the newest {limit:,}. For more, raise --limit.", err=True)
    none = "No run matches." if only != ANY_RUN else f"No run is {state}." if state else "There are no runs."
    return say(*lines or [none])


def _state(tx: Transaction, run: StoredRun) -> str:
    notes = ["owner lost"] * operations.has_lapsed(run, tx.now)
    if _is_in_doubt(tx, run):
        notes.append("in doubt")
    elif run.state == "effect_uncertain":
        notes.append("settled, awaiting resume" if is_resumable(tx, run) else "settled")
    return f"{run.state} ({', '.join(notes)})" if notes else run.state


def _is_in_doubt(tx: Transaction, run: StoredRun) -> bool:
    own = (operations.as_reviewed(tx, effect) for effect in tx.effects_of(run.id))
    return any(effect.status == "uncertain" for effect in own) or bool(operations.holding_up(tx, run))


def is_resumable(tx: Transaction, run: StoredRun) -> bool:
    if operations.has_lapsed(run, tx.now):
        return not run.final and tx.cancels([run.id]).get(run.id) is not False
    return operations.is_resumable(run)


def run_data(tx: Transaction, run: StoredRun) -> dict[str, Any]:
    return {
        **{name: getattr(run, name) for name in ("id", "state", "stop_reason", "phase", "conversation", "attempt")},
        "owner_lost": operations.has_lapsed(run, tx.now),
        "in_doubt": _is_in_doubt(tx, run),
        "resumable": is_resumable(tx, run),
        "turns": run.spending.turns,
        "usage": asdict(run.spending.usage),
        "seconds": run.spending.seconds,
        "created_at": run.created_at,
        "updated_at": run.updated_at,
    }


def cancel(
    id: RunId,
    wait: Wait = False,
    resumable: Annotated[bool, typer.Option("--resumable", help="Allow it to be resumed.")] = False,
    place: Place = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """Cancel a run in another process, or as soon as it starts."""
    with opened(place) as store:
        with store.transaction(durable=True) as tx:
            id = full_id(tx, id, to_change=True)
            before, run = tx.run(id), operations.request_cancel(tx, id, resumable=resumable)
        if wait and run is not None and run.owner is not None:
            run = await_end(store, id)
        if wait and run is None:
            refuse(f"{_NOT_YET.format(id)} There is nothing to wait for.")
        if as_json:
            with store.transaction(write=False) as tx:
                say_json({"id": id, "state": None} if run is None else run_data(tx, run))
            return
    if run is None:
        say(_NOT_YET.format(id))
    elif run.state not in ENDS:
        say(f"Run {id} has been told to stop.")
    else:
        say(_after_cancel(before, run))
        if run.state == "effect_uncertain":
            say(f"To settle what is uncertain: {command(place, 'review')}")


def _after_cancel(before: StoredRun | None, run: StoredRun) -> str:
    """What a cancel has changed, for a run that has ended."""
    if before is None or before.owner is not None:
        return f"Run {run.id} has ended: {run.state}." + " It can't be resumed." * run.final
    if run.final and not before.final:
        return f"Run {run.id} had stopped as {run.state}. That is now final: it can no longer be resumed."
    return f"Run {run.id} had already ended: {run.state}. Nothing has changed."


def await_end(store: Store, run_id: str) -> StoredRun | None:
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
        operations.reap_if_lapsed(tx, run_id)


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
        removed = pruning.prune(store, before).runs
    say_json({"removed": removed}) if as_json else say(f"Removed {counted(removed, 'run')}.")
