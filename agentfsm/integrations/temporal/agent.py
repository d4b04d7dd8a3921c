"""An agent as its workers and its clients both know it, and a client's handle on one of its runs."""

from __future__ import annotations

import inspect
import json
import os
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from math import inf
from typing import Any, Generic, TypeVar, Unpack, overload

from temporalio.client import Client, WorkflowFailureError, WorkflowHandle
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import ApplicationError, CancelledError, WorkflowAlreadyStartedError
from temporalio.worker import Worker

from agentfsm.integrations.temporal.activities import HEARTBEAT, Activities
from agentfsm.integrations.temporal.workflow import MEMO, WORKFLOW, Report, Request, RunWorkflow
from agentfsm.machine.codec import dumps, from_data
from agentfsm.machine.records import Outcome
from agentfsm.runtime.errors import STOPPED_IN, RunStopped
from agentfsm.runtime.review import checked_store
from agentfsm.runtime.run import Limits, Run
from agentfsm.runtime.spec import function_name, text, type_hints
from agentfsm.store.operations import RunExists
from agentfsm.store.protocol import Store

T = TypeVar("T")

_WORKER_DEFAULTS: dict[str, Any] = {
    "max_heartbeat_throttle_interval": HEARTBEAT,
    # A cancel would wait this long for a dead worker that has the workflow in its cache.
    "sticky_queue_schedule_to_start_timeout": timedelta(seconds=1),
}


class TemporalAgent(Generic[T]):
    """An agent, the task queue that is its alone, and the limits of each run, as for `Run`.

    Arguments and the answer travel as JSON, and are rebuilt from the agent's annotations.
    """

    @overload
    def __init__(self, agent: Callable[..., Awaitable[T]], *, task_queue: str, **limits: Unpack[Limits]) -> None: ...
    @overload
    def __init__(self, agent: Callable[..., T], *, task_queue: str, **limits: Unpack[Limits]) -> None: ...
    def __init__(self, agent: Callable[..., Any], *, task_queue: str, **limits: Unpack[Limits]) -> None:
        self.task_queue = text("task_queue", task_queue)
        self._agent = agent
        self._signature = inspect.signature(agent)
        self._limits = limits
        self._deadline = Run(**limits).remaining  # Bad limits are refused here, and not in each retry.

    def worker(self, client: Client, store: Store, **options: Any) -> Worker:
        """A worker for the task queue, with any of `Worker`'s options. All of them must share one store."""
        if not checked_store(store).keeps_runs:
            raise ValueError("A retry resumes its run from the store. Give the worker fsm.open_store(...).")
        ours = Activities(self._bind, store, self._limits)
        return Worker(
            client,
            task_queue=self.task_queue,
            workflows=[RunWorkflow, *options.pop("workflows", ())],
            activities=[ours.attempt, ours.await_verdicts, ours.cancel, *options.pop("activities", ())],
            **{**_WORKER_DEFAULTS, **options},
        )

    async def start(
        self, client: Client, /, *args: Any, id: str | None = None, conversation: str | None = None
    ) -> RemoteRun[T]:
        """The run's id is also its workflow's. Raises `RunExists` if it has been used."""
        id = os.urandom(8).hex() if id is None else text("id", id)
        request = Request(
            json.loads(dumps(args)),
            None if conversation is None else text("conversation", conversation),
            None if self._deadline == inf else self._deadline,
        )
        self._bind(request.arguments)
        once = WorkflowIDReusePolicy.REJECT_DUPLICATE
        try:
            await client.start_workflow(WORKFLOW, request, id=id, task_queue=self.task_queue, id_reuse_policy=once)
        except WorkflowAlreadyStartedError:
            raise RunExists(f"Temporal already has a run {id!r}. Give this one another id, or use attach.") from None
        return self.attach(client, id)

    def attach(self, client: Client, id: str) -> RemoteRun[T]:
        """A run that was started anywhere."""
        return RemoteRun(client.get_workflow_handle(id, result_type=Report), type_hints(self._agent).get("return", Any))

    def _bind(self, arguments: list[Any]) -> Callable[[], Any]:
        hints, name = type_hints(self._agent), function_name(self._agent)
        try:
            bound = self._signature.bind(*arguments)
        except TypeError as error:
            raise TypeError(f"The arguments don't fit {name}: {error}.") from None
        for key, data in bound.arguments.items():
            declared = hints.get(key, Any)
            try:
                many = self._signature.parameters[key].kind is inspect.Parameter.VAR_POSITIONAL
                bound.arguments[key] = [from_data(d, declared) for d in data] if many else from_data(data, declared)
            except Exception as error:
                raise TypeError(f"The argument {key} of {name} can't be read from JSON as {declared}.") from error
        return partial(self._agent, *bound.args)


class RemoteRun(Generic[T]):
    """A run on Temporal. It goes on whether or not anybody waits for it."""

    def __init__(self, handle: WorkflowHandle[Any, Report], answer_type: Any) -> None:
        self.id = handle.id
        self.handle = handle
        self._answer_type = answer_type

    async def cancel(self) -> None:
        """Asks for a hard stop, for good. `wait` returns once the run has settled."""
        await self.handle.cancel()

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
        answer: T = from_data(json.loads(report.answer), self._answer_type)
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
            raise
