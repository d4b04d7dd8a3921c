"""An agent as its workers and its clients both know it, and a client's handle on one of its runs."""

import os
from collections.abc import Awaitable, Callable
from datetime import timedelta
from math import inf
from typing import Any, Unpack, overload

from temporalio.client import Client, WorkflowFailureError, WorkflowHandle
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import ActivityError, ApplicationError, CancelledError, WorkflowAlreadyStartedError
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from agentfsm import Outcome, Run, RunExists, RunStopped, Store, open_store
from agentfsm.extension import STOPPED_IN, Limits, checked_store, checked_text, from_data
from agentfsm.integrations.temporal.activities import HEARTBEAT, REFUSALS, Activities
from agentfsm.integrations.temporal.typed import TypedAgent
from agentfsm.integrations.temporal.workflow import (
    HEARTBEAT_TIMEOUT,
    MEMO,
    RESUME,
    WORKFLOW,
    Report,
    Request,
    RunWorkflow,
)

_WORKER_DEFAULTS: dict[str, Any] = {
    "max_heartbeat_throttle_interval": HEARTBEAT,
    # A cancel would wait this long for a dead worker that has the workflow in its cache.
    "sticky_queue_schedule_to_start_timeout": timedelta(seconds=1),
    # Each open poll of a frozen worker swallows one retry until that times out. These are the fewest allowed.
    "activity_task_poller_behavior": PollerBehaviorSimpleMaximum(1),
    "workflow_task_poller_behavior": PollerBehaviorSimpleMaximum(2),
}


class TemporalAgent[T]:
    """An agent, the task queue that is its alone, and the limits of each run, as for `Run`.

    Arguments and the answer travel as JSON, and are rebuilt from the agent's annotations.
    """

    @overload
    def __init__(self, agent: Callable[..., Awaitable[T]], *, task_queue: str, **limits: Unpack[Limits]) -> None: ...
    @overload
    def __init__(self, agent: Callable[..., T], *, task_queue: str, **limits: Unpack[Limits]) -> None: ...
    def __init__(self, agent: Callable[..., Any], *, task_queue: str, **limits: Unpack[Limits]) -> None:
        for name in limits.keys() - Limits.__optional_keys__:
            raise TypeError(f"{name} is not a limit. The store goes to `worker`, the id and conversation to `start`.")
        self.task_queue = checked_text("task_queue", task_queue)
        self._agent = TypedAgent(agent)
        self._limits = limits
        # Bad limits are refused here, and not in each retry.
        self._deadline = Run(store=open_store(":memory:"), **limits).remaining

    def worker(self, client: Client, store: Store, **options: Any) -> Worker:
        """A worker for the task queue, with any of `Worker`'s options. All of them must share one store."""
        if not checked_store(store).keeps_runs:
            raise ValueError("A retry resumes its run from the store. Give the worker fsm.open_store(...).")
        ours = Activities(self._agent, store, self._limits)
        return Worker(
            client,
            task_queue=self.task_queue,
            workflows=[RunWorkflow, *options.pop("workflows", ())],
            activities=[
                ours.attempt,
                ours.await_verdicts,
                ours.await_answers,
                ours.cancel,
                *options.pop("activities", ()),
            ],
            **{**_WORKER_DEFAULTS, **options},
        )

    async def start(
        self, client: Client, /, *args: Any, id: str | None = None, conversation: str | None = None
    ) -> RemoteRun[T]:
        """The run's id is also its workflow's. Raises `RunExists` if it has been used."""
        id = os.urandom(8).hex() if id is None else checked_text("id", id)
        request = Request(
            self._agent.encode(args),
            None if conversation is None else checked_text("conversation", conversation),
            None if self._deadline == inf else self._deadline,
            self._agent.name,
        )
        try:
            await client.start_workflow(
                WORKFLOW,
                request,
                id=id,
                task_queue=self.task_queue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                task_timeout=HEARTBEAT_TIMEOUT,
            )
        except WorkflowAlreadyStartedError:
            raise RunExists(f"Temporal already has a run {id!r}. Give this one another id, or use attach.") from None
        return self.attach(client, id)

    def attach(self, client: Client, id: str) -> RemoteRun[T]:
        """A run that was started anywhere."""
        return RemoteRun(client.get_workflow_handle(id, result_type=Report), self._agent)


class RemoteRun[T]:
    """A run on Temporal. It goes on whether or not anybody waits for it."""

    def __init__(self, handle: WorkflowHandle[Any, Report], agent: TypedAgent) -> None:
        self.id = handle.id
        self.handle = handle
        self._agent = agent

    async def cancel(self) -> None:
        """Asks for a hard stop, for good. `wait` returns once the run has settled."""
        await self.handle.cancel()

    async def resume(self) -> None:
        """Continues a run that `fsm.pause` has paused. One that waits for an answer goes on by itself."""
        await self.handle.signal(RESUME)

    async def wait(self) -> Outcome:
        """The outcome, once there is one. It never raises for a stop."""
        outcome: Outcome = from_data((await self._report()).outcome, Outcome)
        return outcome

    async def result(self) -> T:
        """The agent's answer. Raises `RunStopped` if there is none, with the worker's traceback as its cause."""
        report = await self._report()
        if report.answer is None:
            outcome = from_data(report.outcome, Outcome)
            cause = None if report.error is None else ApplicationError(report.error)
            raise STOPPED_IN.get(outcome.state, RunStopped)(outcome) from cause
        answer: T = self._agent.answer(report.answer)
        return answer

    async def _report(self) -> Report:
        try:
            return await self.handle.result()
        except WorkflowFailureError as error:
            if isinstance(error.cause, ApplicationError) and error.cause.details:
                return Report(**error.cause.details[0])
            if isinstance(error.cause, CancelledError):
                report: Report = await (await self.handle.describe()).memo_value(MEMO, type_hint=Report)
                return report
            refusal = error.cause.cause if isinstance(error.cause, ActivityError) else None
            if isinstance(refusal, ApplicationError) and refusal.type in REFUSALS:
                raise REFUSALS[refusal.type](refusal.message) from error
            raise
