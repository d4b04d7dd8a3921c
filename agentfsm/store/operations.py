"""The rules for stored runs and effects, written once for every store. Each function is part of one transaction."""

from collections.abc import Sequence
from typing import Any

from attrs import evolve

from agentfsm.machine.definition import Actor
from agentfsm.machine.effects import UNRESOLVED, Effect, EffectTrigger, Finding, Lookup, move
from agentfsm.machine.ledger import Timeline
from agentfsm.machine.records import Record, Usage
from agentfsm.machine.run import ENDS, RunMachine
from agentfsm.machine.step import OPEN_STATUSES, EffectStatus, StepKind, StepMachine
from agentfsm.store import questions
from agentfsm.store.protocol import StoredRun, Transaction

LEASE = 5.0
"""Seconds for which a run stays its owner's without a word from it."""

_TO_SUCCESS = {"pending": "start", "running": "succeed", "effect_uncertain": "confirm"}


class NotResumable(Exception):
    """The run can't be resumed. The message says why."""


class OwnerAlive(NotResumable):
    def __init__(self, message: str, lease_until: float = 0.0) -> None:
        super().__init__(message)
        self.lease_until = lease_until


class RunExists(ValueError):
    """A new run has the id of a stored one."""


class CannotResolve(LookupError):
    """There is no such effect, or it is not waiting for a verdict."""


def has_lapsed(run: StoredRun, now: float) -> bool:
    """Whether its owner has gone silent."""
    return run.owner is not None and run.lease_until <= now


def _machine(run: StoredRun) -> RunMachine:
    machine = RunMachine(state=run.state)
    machine.set_facts(stop_reason=run.stop_reason, final=run.final)
    return machine


def _fire(machine: RunMachine, trigger: str, run_id: str, now: float) -> Record:
    edge = machine.attempt(trigger)
    assert edge is not None, (machine, trigger)
    return Record.of(edge, "run", run_id=run_id, at=now, stop_reason=machine.stop_reason)


def is_resumable(run: StoredRun) -> bool:
    return _machine(run).attempt("resume") is not None


def already_exists(run_id: str) -> RunExists:
    return RunExists(f"The store already has a run {run_id!r}. Give this one another id, or use Run.resume.")


def create(tx: Transaction, run: StoredRun, *, stopped: bool = False) -> StoredRun:
    """A run that was `stopped` before it began takes no step, so its conversation has not moved on."""
    stored = tx.run(run.id)
    if stored is not None and stored.owner != run.owner:
        raise already_exists(run.id)
    # Before the timeline is read, since a live run locks itself and then that.
    if run.conversation is not None and not stopped:
        questions.supersede(tx, run.conversation)
    began = 0 if run.conversation is None else tx.timeline(Timeline.id_of(run.conversation, run.id)).sequence
    run = evolve(run, lease_until=tx.now + LEASE, created_at=tx.now, began=began, updated_at=tx.now)
    tx.put_run(run)
    return run


def check_resumable(tx: Transaction, run_id: str) -> StoredRun:
    """Raises unless the run can be resumed, now or once its owner has turned out to be dead."""
    run = tx.run(run_id)
    if run is None:
        raise NotResumable(f"The store has no run {run_id!r}. A run can be resumed only if it was given a store.")
    if run.state == "completed":
        raise NotResumable(f"Run {run_id} has completed. Start a new run.")
    if run.final or tx.cancels([run_id]).get(run_id) is False:
        raise NotResumable(f"Run {run_id} was cancelled for good. Only `cancel(resumable=True)` allows a resume.")
    return run


def resume(tx: Transaction, run_id: str, token: str) -> StoredRun:
    run = check_resumable(tx, run_id)
    if run.owner == token:  # An earlier commit has landed after all.
        return run
    if has_lapsed(run, tx.now):
        reap(tx, run)
        run = check_resumable(tx, run_id)
    if run.owner is not None:
        raise OwnerAlive(f"Run {run_id} is still running elsewhere. Cancel it first, or wait.", run.lease_until)
    _doubt_what_it_holds(tx, run_id)  # An intent whose commit gave no answer may have outlasted the run.
    machine = _machine(run)
    tx.append(run_id, [_fire(machine, "resume", run_id, tx.now)])
    run = evolve(run, state=str(machine.state), stop_reason=None, attempt=run.attempt + 1, owner=token, journalled=0)
    run = evolve(run, lease_until=tx.now + LEASE, updated_at=tx.now)
    tx.put_run(run)
    return run


def release(tx: Transaction, run: StoredRun) -> StoredRun:
    """Stores a run that has ended. A cancel that came too late to stop it still rules out a resume."""
    resumable = tx.cancels([run.id]).get(run.id)
    if resumable is not None:
        tx.drop_cancel(run.id)
    run = evolve(run, owner=None, lease_until=0.0, final=run.final or resumable is False, updated_at=tx.now)
    tx.put_run(run := evolve(run, pause_asked=False))
    if not is_resumable(run):
        questions.close_all(tx, run.id)
    return run


def reap(tx: Transaction, run: StoredRun) -> StoredRun:
    """Ends the attempt of an owner that has gone silent, and so fences it off."""
    _doubt_what_it_holds(tx, run.id)
    machine = _machine(run)
    machine.set_facts(unknown=len(uncertain_of(tx, run.id)))
    lost = _fire(machine, "owner_lost", run.id, tx.now)
    behind = _records_behind(tx, run.id)
    steps = _close_steps([*tx.journal(run.id), *behind], machine.stop_reason, tx.now)
    tx.append(
        run.id,
        [*behind, lost, *steps, *(_fire(machine, trigger, run.id, tx.now) for trigger in ("quiesced", "settle"))],
    )
    if any(record.kind is StepKind.MODEL and record.dest == "cancelled" for record in steps):
        run = evolve(run, spending=evolve(run.spending, usage=Usage()))
    return release(tx, evolve(run, state=str(machine.state), stop_reason=machine.stop_reason))


def reap_if_lapsed(tx: Transaction, run_id: str) -> bool:
    """For a run that was seen in a list, which is only a view. Returns whether it is without an owner now."""
    run = tx.run(run_id)
    if run is not None and has_lapsed(run, tx.now):
        run = reap(tx, run)
    return run is None or run.owner is None


def _doubt_what_it_holds(tx: Transaction, run_id: str) -> None:
    for effect in tx.effects_of(run_id):
        if effect.holder == run_id:
            tx.put_effect(in_doubt(effect, tx.now))


def in_doubt(effect: Effect, now: float) -> Effect:
    """The effect, made uncertain if it is in flight."""
    return move(effect, EffectTrigger.DOUBT, now) or effect


def _records_behind(tx: Transaction, run_id: str) -> list[Record]:
    """The journal runs a little behind the ledger: a write may have started, or succeeded, without a record of that."""
    last, records = _last_records(tx.journal(run_id)), []
    for effect in tx.effects_of(run_id):
        if effect.run_id != run_id or effect.status in (EffectStatus.NOT_APPLIED, EffectStatus.COMPENSATED):
            continue
        triggers = _TO_SUCCESS if effect.status is EffectStatus.CONFIRMED else {"pending": "start"}
        while (state := last[effect.step_id].dest if effect.step_id in last else "pending") in triggers:
            at = effect.sent_at if state == "pending" else effect.updated_at
            last[effect.step_id] = _step_record(StepKind.WRITE, state, triggers[state], **_about(effect), at=at)
            records.append(last[effect.step_id])
    return records


def _last_records(journal: list[Record]) -> dict[str, Record]:
    return {record.step_id: record for record in journal if record.step_id is not None}


def _close_steps(journal: list[Record], stop_reason: str | None, now: float) -> list[Record]:
    records = []
    for step in (record for record in _last_records(journal).values() if record.dest in OPEN_STATUSES):
        about = {"run_id": step.run_id, "step_id": step.step_id, "tool_name": step.tool_name, "at": now}
        trigger = "skip" if step.dest == "pending" else "cancel"
        started = step.dest == "running" or step.source == "running"
        records.append(_step_record(step.kind, step.dest, trigger, started, stop_reason=stop_reason, **about))
    return records


def _about(effect: Effect) -> dict[str, Any]:
    return {"run_id": effect.run_id, "step_id": effect.step_id, "tool_name": effect.tool_name}


def _step_record(kind: Any, state: str, trigger: str, started: bool = True, **fields: Any) -> Record:
    step = StepMachine(kind, RunMachine(), state=state, started=started)
    edge = step.attempt(trigger)
    assert edge is not None, (step, trigger)
    return Record.of(edge, "step", kind=kind, effect_status=step.effect_status, **fields)


def request_cancel(tx: Transaction, run_id: str, *, resumable: bool) -> StoredRun | None:
    """Returns the run as it is now, or `None` if it has yet to start."""
    run = tx.run(run_id)
    if run is not None and has_lapsed(run, tx.now):
        run = reap(tx, run)
    if run is None or run.state not in ENDS:
        tx.put_cancel(run_id, resumable=resumable)
    elif not resumable and is_resumable(run):
        tx.put_run(run := evolve(run, final=True, updated_at=tx.now))
    if not resumable:
        questions.close_all(tx, run_id)
    return run


def request_pause(tx: Transaction, run_id: str) -> bool:
    """Whether the run has a live owner to ask."""
    run = tx.run(run_id)
    if run is None or run.owner is None or has_lapsed(run, tx.now):
        return False
    tx.put_run(evolve(run, pause_asked=True))
    tx.announce()
    return True


def uncertain_of(tx: Transaction, run_id: str) -> list[Effect]:
    return [effect for effect in tx.effects_of(run_id) if effect.status in UNRESOLVED]


def current(tx: Transaction, effect: Effect) -> Effect:
    """The effect, made uncertain if it is in flight and its holder has gone silent."""
    if effect.status is not EffectStatus.IN_FLIGHT or effect.holder is None:
        return effect
    holder = tx.run(effect.holder)
    if holder is not None and has_lapsed(holder, tx.now):
        reap(tx, holder)
    elif holder is not None and holder.owner is None:
        tx.put_effect(in_doubt(tx.effect(effect.idempotency_key) or effect, tx.now))
    return tx.effect(effect.idempotency_key) or effect


def settle(tx: Transaction, finding: Finding) -> None:
    """Stores a holder's verdict, if the effect's table still has a row for it."""
    stored = tx.effect(finding.taken.idempotency_key)
    if stored is not None and (settled := finding.applied_to(stored, tx.now)) is not None:
        tx.put_effect(settled)


def complete(tx: Transaction, timeline_id: str, known: Sequence[str]) -> None:
    """A run has completed, so the writes that it knew of are not lost for the runs that begin from now on."""
    timeline = tx.timeline(timeline_id).after_completion()
    tx.put_timeline(timeline)
    tx.clear(known, timeline.sequence)


def as_reviewed(tx: Transaction, effect: Effect) -> Effect:
    """Like `current`, and changes nothing."""
    holder = None if effect.status is not EffectStatus.IN_FLIGHT or effect.holder is None else tx.run(effect.holder)
    orphaned = holder is not None and (holder.owner is None or has_lapsed(holder, tx.now))
    return in_doubt(effect, effect.updated_at) if orphaned else effect


def awaiting_review(tx: Transaction, *, prefix: str = "") -> list[Effect]:
    """The uncertain effects, with those whose holder has gone silent. It changes nothing."""
    effects = (as_reviewed(tx, effect) for effect in tx.unresolved(prefix=prefix))
    return [effect for effect in effects if effect.status is EffectStatus.UNCERTAIN]


def holding_up(tx: Transaction, run: StoredRun) -> list[Effect]:
    """For a run that has ended in doubt: other runs' uncertain writes that it may have met, and a resume would too."""
    if run.state != "effect_uncertain":
        return []
    earlier = [effect for effect in awaiting_review(tx) if effect.run_id != run.id and effect.sent_at <= run.updated_at]
    tools = {record.tool_name for record in tx.journal(run.id)} if earlier else set()
    return [
        effect
        for effect in earlier
        if (run.conversation and effect.conversation == run.conversation) or (effect.once and effect.tool_name in tools)
    ]


def resolve(tx: Transaction, key: str, *, applied: bool, result: str | None, by: str, journal: bool = True) -> Effect:
    effect = tx.effect(key)
    if effect is None:
        raise CannotResolve(f"The store has no effect with the key {key!r}. Is it the store that the run used?")
    effect = current(tx, effect)
    status = EffectStatus.CONFIRMED if applied else EffectStatus.NOT_APPLIED
    if effect.status is status:
        if result not in (None, "null", effect.result):
            raise CannotResolve(f"The effect {key} is already confirmed, and its result can't be changed.")
        return effect
    if effect.status is EffectStatus.IN_FLIGHT:
        raise CannotResolve(f"The effect {key} is in flight in run {effect.holder}. Wait for that, or cancel it.")
    verdict = EffectTrigger.CONFIRM if applied else EffectTrigger.DECLINE
    if effect.status is not EffectStatus.UNCERTAIN:
        raise CannotResolve(f"The effect {key} is not uncertain: it is {effect.status}.")
    effect = move(effect, verdict, tx.now, by=Actor.REVIEWER, result=result, version=effect.version + 1) or effect
    tx.put_effect(effect)
    if journal:
        _journal_verdict(tx, effect, by)
    return effect


def record_lookup(tx: Transaction, finding: Finding, lookup: Lookup, *, by: str, journal: bool) -> Effect | None:
    """Stores what a lookup outside any run has answered. Returns the effect, unless it was settled and let go."""
    if (stored := tx.effect(finding.taken.idempotency_key)) is None:
        return None
    settled = None if finding.trigger is EffectTrigger.DOUBT else finding.applied_to(stored, tx.now)
    tx.put_effect(effect := evolve(settled or stored, lookups=stored.lookups_with(lookup)))
    if journal and settled is not None and stored.status is EffectStatus.UNCERTAIN:
        _journal_verdict(tx, effect, by)
    return effect


def _journal_verdict(tx: Transaction, effect: Effect, by: str) -> None:
    trigger = "confirm" if effect.status is EffectStatus.CONFIRMED else "rule_out"
    record = _step_record(StepKind.WRITE, "effect_uncertain", trigger, **_about(effect), at=tx.now, by=by)
    tx.append(effect.run_id, [record])
