"""A worker's side of the workflow. The store says where a run stands, so each activity may be repeated anywhere."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from agentfsm.integrations.temporal import reports
from agentfsm.integrations.temporal.workflow import (
    ATTEMPT,
    AWAIT_VERDICTS,
    CANCEL,
    HEARTBEAT_TIMEOUT,
    Assignment,
    Report,
)
from agentfsm.machine.effects import UNRESOLVED
from agentfsm.machine.records import Outcome
from agentfsm.runtime.run import Limits, Run
from agentfsm.store import operations
from agentfsm.store.operations import OwnerAlive, RunExists
from agentfsm.store.protocol import Store, StoredRun, StoreUnavailable, Transaction

T = TypeVar("T")

HEARTBEAT = HEARTBEAT_TIMEOUT / 4
_WAIT_FOR_LEASE = 0.2
_INTERRUPTIONS = ("owner_lost", "cancel")
"""The stop reasons of an attempt that died or was handed over."""


def _again(why: str) -> ApplicationError:
    """Has Temporal retry the activity, and log no warning."""
    return ApplicationError(why, category=ApplicationErrorCategory.BENIGN)


class Activities:
    def __init__(self, bind: Callable[[list[Any]], Callable[[], Any]], store: Store, limits: Limits) -> None:
        self._bind = bind
        self._store = store
        self._limits = limits

    async def _transact(self, action: Callable[[Transaction], T], *, write: bool = True) -> T:
        def transact() -> T:
            with self._store.transaction(write=write, durable=write) as tx:
                return action(tx)

        return await asyncio.to_thread(transact)

    @activity.defn(name=ATTEMPT)
    async def attempt(self, assignment: Assignment) -> Report:
        heart = asyncio.create_task(_beat())
        try:
            return await self._attempt(assignment)
        finally:
            heart.cancel()

    async def _attempt(self, assignment: Assignment) -> Report:
        info, clock = activity.info(), asyncio.get_running_loop().time
        began, first = clock(), info.attempt == 1 and not assignment.reviewed
        try:
            call = self._bind(assignment.request.arguments)
        except TypeError as error:
            raise ApplicationError(str(error), type="TypeError", non_retryable=True) from error
        found = None if first else await self._unowned(assignment.run_id)
        if isinstance(found, Report):
            return found
        # Both instants are on the server's clock, so a worker's may be wrong.
        ends_at, now = assignment.ends_at, info.started_time.timestamp() + clock() - began
        limits: Limits = {**self._limits, "deadline": None if ends_at is None else max(0.0, ends_at - now)}
        if found is None:
            run = Run(id=assignment.run_id, store=self._store, conversation=assignment.request.conversation, **limits)
        else:
            run = await asyncio.to_thread(partial(Run.resume, found.id, store=self._store, **limits))
        return await _execute(run, call, first=first)

    async def _unowned(self, run_id: str) -> Report | StoredRun | None:
        """Waits until the last owner has ended or lapsed. A report says that there is nothing left to attempt."""

        def look(tx: Transaction) -> Report | StoredRun | None:
            run = tx.run(run_id)
            if run is not None and operations.has_lapsed(run, tx.now):
                run = operations.reap(tx, run)
            if run is None or run.owner is not None:
                return run
            needs_review = run.stop_reason not in _INTERRUPTIONS and operations.uncertain_of(tx, run_id)
            return reports.from_store(tx, run) if needs_review or not operations.is_resumable(run) else run

        while isinstance(found := await self._transact(look), StoredRun) and found.owner is not None:
            await asyncio.sleep(_WAIT_FOR_LEASE)
        return found

    @activity.defn(name=AWAIT_VERDICTS)
    async def await_verdicts(self, run_id: str, keys: list[str]) -> None:
        def awaited(tx: Transaction) -> list[str]:
            run = tx.run(run_id)
            effects = map(tx.effect, keys if run is not None and operations.is_resumable(run) else ())
            return [effect.idempotency_key for effect in effects if effect and effect.status in UNRESOLVED]

        if waiting := await self._transact(awaited, write=False):
            raise _again(f"The run waits for a verdict: agentfsm resolve {waiting[0]}")

    @activity.defn(name=CANCEL)
    async def cancel(self, run_id: str) -> Report | None:
        """`None` while somebody owns the run."""

        def cancel(tx: Transaction) -> Report | None:
            run = operations.request_cancel(tx, run_id, resumable=False)
            if run is None:
                return reports.never_started(run_id)
            return reports.from_store(tx, run) if run.owner is None else None

        return await self._transact(cancel)


async def _beat() -> None:
    while True:
        activity.heartbeat()
        await asyncio.sleep(HEARTBEAT.total_seconds())


async def _execute(run: Run, call: Callable[[], Any], *, first: bool) -> Report:
    def keep_answer(tx: Transaction) -> None:
        """If this worker dies before it has reported, the retry can't call the agent again for it."""
        if run.state == "completed":
            assert run._execution.agent is not None
            tx.put_checkpoint(run.id, json.dumps(reports.answer_fields(run._execution.agent.answer())))

    run._execution.keep().with_ending = keep_answer
    answer, cancel = {}, None
    try:
        with suppress(Exception):  # The outcome has it.
            answer = reports.answer_fields(await run.execute(call))
    except asyncio.CancelledError as error:  # The run has been cancelled, resumably, and has ended.
        cancel = error
    outcome, why = run.outcome, activity.cancellation_details()
    assert outcome is not None
    if cancel is not None and (outcome.state == "completed" or not (why and why.cancel_requested)):
        raise _again("The worker has handed the run over.")
    if isinstance(outcome.error, RunExists) and first:
        raise ApplicationError(str(outcome.error), type="RunExists", non_retryable=True)
    if _was_interrupted(outcome):
        raise _again("The attempt has lost its lease or its store.")
    return replace(reports.stopped(outcome), **answer)


def _was_interrupted(outcome: Outcome) -> bool:
    """Whether it is the worker that failed, and not the agent."""
    if outcome.stop_reason == "fail" and isinstance(outcome.error, StoreUnavailable | OwnerAlive | RunExists):
        return True
    unreviewable = bool(outcome.uncertain) and not outcome.stored and outcome.stop_reason != "cancel"
    return unreviewable or outcome.stop_reason == "owner_lost"
