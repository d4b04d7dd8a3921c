"""Runs the lookups for a store's uncertain writes, outside the runs that made them. It never sends or undoes a write.

A write is not taken while it is looked up, so a crash here leaves nothing behind.

Who wins a race: the effect's table. "Not applied" counts only if nobody has taken or settled the write meanwhile.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any, NamedTuple

from agentfsm.concurrency.backends import THREAD, drive
from agentfsm.machine.effects import Effect, EffectTrigger, Finding, Lookup
from agentfsm.machine.step import EffectStatus
from agentfsm.runtime.api.callers import caller_of
from agentfsm.runtime.api.decorators import write_tool_of
from agentfsm.runtime.api.review import checked_store, uncertain
from agentfsm.runtime.api.run import Run
from agentfsm.runtime.base.core import AttemptCore
from agentfsm.runtime.base.errors import Refused
from agentfsm.runtime.base.functions import function_name
from agentfsm.runtime.writes.identity import lookup_digest
from agentfsm.runtime.writes.lookups import Answer, Inquiry, answer_of, is_still_sending, time_for_inquiry
from agentfsm.runtime.writes.replay import stored_form
from agentfsm.store import operations
from agentfsm.store.protocol import Store


class _Source(NamedTuple):
    look_up: Callable[[Effect], Any]
    timeout: float
    speaks_for: Callable[[Effect], bool]


async def reconcile(*functions: Callable[..., Any], store: Store | None = None) -> list[Effect]:
    """Looks up each uncertain write that one of `functions` speaks for, and returns those writes as they are now.

    A write with `reconcile=` speaks for its own calls, and a lookup for the writes that were declared with it.
    """
    run, sweep = _prepare(functions, store)
    return await run.execute(sweep)


def reconcile_sync(*functions: Callable[..., Any], store: Store | None = None) -> list[Effect]:
    run, sweep = _prepare(functions, store)
    return run.execute_sync(sweep)


def _prepare(functions: Sequence[Callable[..., Any]], store: Store | None) -> tuple[Run, Callable[[], list[Effect]]]:
    """The lookups get their threads, their loop and their time limits from a run that takes no step."""
    if not functions:
        raise TypeError("Give reconcile the writes, or their lookups, as in reconcile(refund, store=store).")
    run = Run(deadline=None)
    sources, store = [_source(function) for function in functions], checked_store(store)

    def reconcile() -> list[Effect]:
        return drive(_sweep(run._attempt, sources, store))

    return run, reconcile


def _source(function: Callable[..., Any]) -> _Source:
    if not callable(function):
        raise TypeError(f"Give reconcile writes or their lookups, and the store as store=, not {function!r}.")
    if (tool := write_tool_of(function)) is None:
        digest = lookup_digest(function)
        return _Source(function, inf, lambda effect: effect.lookup_function == digest)
    if tool.spec.reconcile is None:
        raise ValueError(f"{tool.spec.name} has no lookup. Declare it with fsm.write(reconcile=...).")
    return _Source(tool.spec.reconcile, tool.spec.timeout, tool.made)


async def _sweep(attempt: AttemptCore, sources: list[_Source], store: Store) -> list[Effect]:
    """It runs on a thread, since the store's transactions block."""
    looked_up = []
    for doubt in uncertain(store):
        if (source := _source_for(doubt, sources, attempt)) is None:
            continue
        with store.transaction() as tx:  # A silent holder is fenced off first, so that it can't send after the lookup.
            stored = tx.effect(doubt.idempotency_key)
            effect = stored and operations.current(tx, stored)
        if effect is not None and effect.status is EffectStatus.UNCERTAIN:
            looked_up.append(_record(store, effect, await _ask(attempt, source, effect), function_name(source.look_up)))
    return [effect for effect in looked_up if effect is not None]


def _source_for(doubt: Effect, sources: list[_Source], attempt: AttemptCore) -> _Source | None:
    fitting = [source for source in sources if source.speaks_for(doubt)]
    if any(source.look_up != fitting[0].look_up for source in fitting):
        attempt.warn(f"several lookups fit the write {doubt.idempotency_key}, so none was asked. Give only one.")
        return None
    return min(fitting, key=lambda source: source.timeout == inf, default=None)


async def _ask(attempt: AttemptCore, source: _Source, effect: Effect) -> Answer:
    key, was_still_sending = effect.idempotency_key, is_still_sending(effect.idempotency_key)
    deadline = attempt.clock.now() + time_for_inquiry(attempt.grace, source.timeout)
    lookup = Inquiry(attempt, function_name(source.look_up), attempt.places.loop, deadline=deadline, key=key)
    sweep = caller_of("reconcile")
    with attempt.lock:
        if not sweep.interrupted:
            sweep.adopt(lookup)  # A stop now reaches the lookup too.
            lookup.start(partial(source.look_up, effect), attempt.places.threads())
        else:
            lookup.abandon()
    await THREAD.wait(lookup.reply)
    with attempt.lock:
        sweep.disown(lookup)
    if sweep.interrupted:
        raise Refused
    return answer_of(lookup, was_still_sending=was_still_sending)


def _record(store: Store, effect: Effect, answer: Answer, name: str) -> Effect | None:
    result = stored_form(answer.result) if answer.trigger is EffectTrigger.CONFIRM else None
    finding = Finding(effect, answer.trigger, {"result": result})
    with store.transaction(durable=True) as tx:
        return operations.record_lookup(tx, finding, Lookup(tx.now, answer.words), by=name, journal=store.keeps_runs)
