"""The workflow of one run: attempts until it ends, a wait for each verdict or answer, and a cancel that lets it settle.

Temporal replays this code. A change to the order of its commands needs `workflow.patched`.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

WORKFLOW = "agentfsm.run"
ATTEMPT, AWAIT_VERDICTS, CANCEL = "agentfsm.attempt", "agentfsm.await_verdicts", "agentfsm.cancel"
AWAIT_ANSWERS, RESUME = "agentfsm.await_answers", "agentfsm.resume"
MEMO = "agentfsm.report"
"""A workflow that ends as cancelled has neither a result nor details, so its report is in this memo."""

HEARTBEAT_TIMEOUT = timedelta(seconds=4)
"""Temporal retries the activity of a worker that is silent for this long. The retry then waits out the run's lease."""
_NO_LIMIT = timedelta(days=3650)
_STORE_CALL = timedelta(seconds=30)
_RETRY = RetryPolicy(initial_interval=timedelta(seconds=0.1), maximum_interval=timedelta(seconds=3))
_WAIT_FOR_OWNER = 0.5


@dataclass(frozen=True)
class Request:
    arguments: list[Any]
    conversation: str | None
    deadline: float | None
    """Seconds from the workflow's start, on the Temporal server's clock."""
    agent: str
    """Its name, which a worker checks against its own agent's."""


@dataclass(frozen=True)
class Assignment:
    run_id: str
    request: Request
    ends_at: float | None
    """Unix time."""
    reviewed: bool = False
    """The workflow has waited for a person: for verdicts, for an answer, or to be resumed."""
    after_attempt: int = 0
    """The attempt whose pause the workflow has waited out. A retry that finds a later pause leaves it be."""


@dataclass(frozen=True)
class Report:
    outcome: dict[str, Any]
    answer: str | None = None
    """JSON text, if there is an answer."""
    error: str | None = None
    """The traceback of what failed."""
    attempt: int = 0
    """For a run that has paused, the store's number for the attempt that did."""


@workflow.defn(name=WORKFLOW, sandboxed=False)
class RunWorkflow:
    _attempt: workflow.ActivityHandle[Report] | None = None
    _resume_asked = False

    @workflow.signal(name=RESUME)
    def resume(self) -> None:
        self._resume_asked = True

    @workflow.run
    async def run(self, request: Request) -> Report:
        try:
            report = await self._see_through(request)
        except asyncio.CancelledError, ActivityError:
            if workflow.cancellation_reason() is None:
                raise
            report = await self._cancel()
            if report.outcome["state"] == "cancelled":
                workflow.upsert_memo({MEMO: report})
                raise
        if report.answer is None:
            state, reason = report.outcome["state"], report.outcome["stop_reason"]
            message = f"The run gave no answer. It ended in {state}, by {reason}."
            raise ApplicationError(message, report, type=state, non_retryable=True)
        return report

    async def _see_through(self, request: Request) -> Report:
        info = workflow.info()
        ends_at = None if request.deadline is None else info.workflow_start_time.timestamp() + request.deadline
        assignment = Assignment(info.workflow_id, request, ends_at)
        while True:
            self._attempt = workflow.start_activity(
                ATTEMPT,
                assignment,
                result_type=Report,
                start_to_close_timeout=_NO_LIMIT,
                heartbeat_timeout=HEARTBEAT_TIMEOUT,
                retry_policy=_RETRY,
                cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            )
            report = await asyncio.shield(self._attempt)
            asked_at = workflow.time()
            if not await self._await_people(report.outcome):
                return report
            if ends_at is not None:  # Time spent waiting for a person doesn't count against the deadline.
                ends_at += workflow.time() - asked_at
            assignment = replace(assignment, ends_at=ends_at, reviewed=True, after_attempt=report.attempt)

    async def _await_people(self, outcome: dict[str, Any]) -> bool:
        """Whether the run goes on. Each activity polls by failing and being retried, which adds no history."""
        poll = partial(workflow.start_activity, start_to_close_timeout=_STORE_CALL, retry_policy=_RETRY)
        run_id = workflow.info().workflow_id
        if not outcome["resumable"] or outcome["stop_reason"] == "cancel":
            return False
        if outcome["uncertain"]:
            await poll(AWAIT_VERDICTS, args=[run_id, [effect["idempotency_key"] for effect in outcome["uncertain"]]])
            return True
        if outcome["state"] != "paused":
            return False
        answered = poll(AWAIT_ANSWERS, args=[run_id, [question["id"] for question in outcome["questions"]]])
        try:
            await workflow.wait_condition(lambda: self._resume_asked or answered.done())
        finally:
            answered.cancel()
        resumed, self._resume_asked = self._resume_asked, False
        return resumed or bool(answered.result())

    async def _cancel(self) -> Report:
        """Cancels by both routes: the store's is quick, and Temporal's works even while the store is down."""
        assert self._attempt is not None
        self._attempt.cancel()
        settled = await self._cancel_in_store()
        with suppress(ActivityError, asyncio.CancelledError):
            report = await self._attempt
            if report.outcome["stored"] and not report.outcome["resumable"]:
                return report
        while settled is None and (settled := await self._cancel_in_store()) is None:
            await workflow.sleep(_WAIT_FOR_OWNER)
        return settled

    async def _cancel_in_store(self) -> Report | None:
        # Local, so that it doesn't queue behind the runs that fill the workers.
        settled: Report | None = await workflow.execute_local_activity(
            CANCEL,
            workflow.info().workflow_id,
            result_type=Report | None,  # type: ignore[arg-type]
            start_to_close_timeout=_STORE_CALL,
            retry_policy=_RETRY,
        )
        return settled
