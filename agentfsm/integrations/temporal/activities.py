"""A worker's side of the workflow. The store says where a run stands, so each activity may be repeated anywhere."""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from agentfsm import NotResumable, Outcome, QuestionStatus, Run, RunExists, Store
from agentfsm.extension import UNRESOLVED, Limits, RunControl, StoredRun, StoreUnavailable, Transaction, operations
from agentfsm.integrations.temporal import reports
from agentfsm.integrations.temporal.typed import TypedAgent
from agentfsm.integrations.temporal.workflow import (
    ATTEMPT,
    AWAIT_ANSWERS,
    AWAIT_VERDICTS,
    CANCEL,
    HEARTBEAT_TIMEOUT,
    Assignment,
    Report,
)

HEARTBEAT = HEARTBEAT_TIMEOUT / 4
REFUSALS: dict[str, type[Exception]] = {"TypeError": TypeError, "RunExists": RunExists}
"""Why a worker may refuse to begin a run. No retry would mend them."""
_PAUSE = 0.2


def _again(why: str) -> ApplicationError:
    """Has Temporal retry the activity, and log no warning."""
    return ApplicationError(why, category=ApplicationErrorCategory.BENIGN)


def _refusal(error: Exception) -> ApplicationError:
    return ApplicationError(str(error), type=type(error).__name__, non_retryable=True)


class Activities:
    def __init__(self, agent: TypedAgent, store: Store, limits: Limits) -> None:
        self._agent = agent
        self._store = store
        self._limits = limits

    async def _transact[T](self, action: Callable[[Transaction], T], *, write: bool = True) -> T:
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
        if (wanted := assignment.request.agent) != self._agent.name:
            why = f"A run of {wanted} reached a worker of {self._agent.name}. Give each agent a task queue of its own."
            # A run that has begun must still be settled, so it is retried until it reaches the right worker.
            raise _refusal(TypeError(why)) if first else ApplicationError(why)
        try:
            call = self._agent.bind(assignment.request.arguments)
        except TypeError as error:
            raise _refusal(error) from error
        found = None if first else await self._unowned(assignment.run_id, partial(_was_cut_short, assignment))
        while not isinstance(found, Report):
            # Both instants are on the server's clock, so a worker's may be wrong.
            ends_at, now = assignment.ends_at, info.started_time.timestamp() + clock() - began
            limits: Limits = {**self._limits, "deadline": None if ends_at is None else max(0.0, ends_at - now)}
            if found is None:
                conversation = assignment.request.conversation
                run = Run(id=assignment.run_id, store=self._store, conversation=conversation, **limits)
            else:
                run = await asyncio.to_thread(partial(Run.resume, found.id, store=self._store, **limits))
            await _heed_workflow(run)
            outcome, report = await _execute(run, call)
            if first and isinstance(outcome.error, RunExists) and not outcome.stored:
                raise _refusal(outcome.error)
            if outcome.state == "paused" and (stored := await self._transact(methodcaller("run", run.id))):
                return replace(report, attempt=stored.attempt)
            if not _worker_failed(outcome):
                return report
            # The worker resumes the run itself: a retry would read `failed` in the store, and blame the agent.
            await asyncio.sleep(_PAUSE)
            found, first = await self._unowned(run.id, lambda tx, run: True), False
        return found

    async def _unowned(
        self, run_id: str, goes_on: Callable[[Transaction, StoredRun], bool]
    ) -> Report | StoredRun | None:
        """Waits until nobody owns the run. Returns its row if it is to be resumed, and its report if it is over."""

        def look(tx: Transaction) -> Report | StoredRun | None:
            run = tx.run(run_id)
            if run is not None and operations.has_lapsed(run, tx.now):
                run = operations.reap(tx, run)
            if run is None or run.owner is not None or (operations.is_resumable(run) and goes_on(tx, run)):
                return run
            return reports.from_store(tx, run)

        while isinstance(found := await self._transact(look), StoredRun) and found.owner is not None:
            await asyncio.sleep(_PAUSE)
        return found

    @activity.defn(name=AWAIT_VERDICTS)
    async def await_verdicts(self, run_id: str, keys: list[str]) -> None:
        def awaited(tx: Transaction) -> list[str]:
            run = tx.run(run_id)
            effects = map(tx.effect, keys if run is not None and operations.is_resumable(run) else ())
            return [effect.idempotency_key for effect in effects if effect and effect.status in UNRESOLVED]

        if waiting := await self._transact(awaited, write=False):
            raise _again(f"The run waits for a verdict: agentfsm resolve {waiting[0]}")

    @activity.defn(name=AWAIT_ANSWERS)
    async def await_answers(self, run_id: str, question_ids: list[str]) -> bool:
        """True once a question has an answer. False once none can come: they are closed, or the run's end is final."""

        def verdict(tx: Transaction) -> bool | None:
            run, decided = tx.run(run_id), tx.decided_questions(question_ids)
            if run is None or not operations.is_resumable(run):
                return False
            if any(question.status is not QuestionStatus.CLOSED for question in decided):
                return True
            return False if decided and len(decided) == len(question_ids) else None

        if (answered := await self._transact(verdict, write=False)) is None:
            raise _again("The run is paused. See agentfsm questions.")
        return answered

    @activity.defn(name=CANCEL)
    async def cancel(self, run_id: str) -> Report | None:
        """Cancels the run in the store. Returns its report, or `None` while a worker still owns it."""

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


def _was_cut_short(assignment: Assignment, tx: Transaction, run: StoredRun) -> bool:
    """Whether the run's worker died or handed it over, or what it has waited for has come."""
    reviewed = run.state == "effect_uncertain" and not operations.uncertain_of(tx, run.id)
    return (
        reviewed
        or (run.state, run.attempt) == ("paused", assignment.after_attempt)
        or run.stop_reason in ("owner_lost", "cancel")
    )


async def _heed_workflow(run: Run) -> None:
    """The activity may have been queued for long, so check that its workflow has not been cancelled meanwhile."""
    handle = activity.client().get_workflow_handle(run.id, run_id=activity.info().workflow_run_id)
    workflow = await handle.describe()
    if workflow.close_time is not None:
        raise _again("The workflow has ended.")
    if workflow.raw_description.workflow_extended_info.cancel_requested:
        run.cancel()


async def _execute(run: Run, call: Callable[[], Any]) -> tuple[Outcome, Report]:
    def keep_answer(tx: Transaction, answer: Any) -> None:
        """Stores the answer with the run's end, since a completed run can't be resumed to produce it again."""
        tx.put_checkpoint(run.id, json.dumps(reports.answer_fields(answer)))

    RunControl(run).store_answer(keep_answer)
    answer = {}
    try:
        with suppress(Exception):  # The outcome has it.
            answer = reports.answer_fields(await run.execute(call))
    except asyncio.CancelledError:  # The run has been cancelled, resumably, and has ended.
        why = activity.cancellation_details()
        if run.state == "completed" or not (why and why.cancel_requested):
            raise _again("The worker has handed the run over.") from None
    assert run.outcome is not None
    return run.outcome, replace(reports.of(run.outcome), **answer)


def _worker_failed(outcome: Outcome) -> bool:
    """Whether the fault is the worker's: it has lost the store or the lease, or another worker took the run first."""
    if outcome.stop_reason == "fail":
        turned_away = isinstance(outcome.error, NotResumable | RunExists) and not outcome.stored
        if turned_away or isinstance(outcome.error, StoreUnavailable):
            return True
    unreviewable = bool(outcome.uncertain) and not outcome.stored and outcome.stop_reason != "cancel"
    return unreviewable or outcome.stop_reason == "owner_lost"
