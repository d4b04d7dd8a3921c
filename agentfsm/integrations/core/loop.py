"""For a hand-written loop: runs a reply's tool calls, and appends their results however that ends."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from threading import Lock
from typing import Any

from agentfsm import StepError
from agentfsm.extension import (
    Backend,
    RunControl,
    active_run,
    async_backend,
    declaration_of,
    drive,
    function_name,
    is_unguarded,
    sync_backend,
    yields,
)
from agentfsm.integrations.core.arguments import Parameters
from agentfsm.integrations.core.calls import Call
from agentfsm.integrations.core.history import Answered, Asked
from agentfsm.integrations.core.jobs import Function, Job, Request, at_the_latest_when_it_ends, plainly
from agentfsm.integrations.core.offers import Offering
from agentfsm.integrations.core.policy import NotAppliedErrors, Policy, Reads, Writes
from agentfsm.integrations.core.results import MAY_HAVE_HAPPENED, NEVER_STARTED, Result

Results = list[tuple[Request, Result]]


class _Paused(list[Any]):
    """Nothing was appended, and yet the loop must go on."""

    def __bool__(self) -> bool:
        return True


class Loop(ABC):
    def __init__(
        self,
        functions: Iterable[Function] | Mapping[str, Function],
        /,
        *,
        reads: Reads = (),
        writes: Writes = (),
        not_applied: NotAppliedErrors = (),
        parallel: bool = True,
    ) -> None:
        if not isinstance(parallel, bool):
            raise TypeError(f"parallel must be True or False, not {parallel!r}.")
        self._parallel = parallel
        running = "await fsm.Run().execute(your_loop, ...)"
        self._policy = Policy("Tools(functions, {})", running, reads=reads, writes=writes, not_applied=not_applied)
        self._functions = functions = _by_name(functions)
        self._steps = {name: self._policy.tool(name, function) for name, function in functions.items()}
        self._parameters = {name: Parameters(function) for name, function in functions.items()}
        for name, step in self._steps.items():
            if yields(step):
                raise TypeError(f"{name} is a generator, so a call would not run it. Have it return its result.")
        if unknown := sorted(self._policy.declared - self._steps.keys()):
            raise ValueError(f"{unknown[0]!r} is declared, but the tools are: {', '.join(self._steps)}.")

    def offered(self, schemas: Iterable[Any]) -> list[Any]:
        """For the next model call: those of the schemas that the run's phase allows, and one for each trigger."""
        schemas = list(schemas)
        if is_unguarded():
            return schemas
        offering = Offering(
            self._policy, {name: self._policy.is_write(name, step) for name, step in self._steps.items()}
        )

        def is_kept(schema: Any) -> bool:
            name = self._name_in(schema)
            return any(map(offering.keeps, [each for each in self._steps if each.startswith(f"{name}.")] or [name]))

        triggers = (self._trigger(name, description, schemas) for name, description in offering.triggers.items())
        return [*filter(is_kept, schemas), *triggers]

    async def run(self, reply: Any, messages: list[Any]) -> list[Any]:
        """Runs the reply's tool calls, and appends a result for each to `messages`, even if the run stops meanwhile.

        Only a pause leaves a call without one: the call that awaits an answer, which is for `run_pending`.

        Returns what it has appended. That is false only if the model has finished its turn.
        """
        return await self._run(reply, messages, async_backend())

    def run_sync(self, reply: Any, messages: list[Any]) -> list[Any]:
        return drive(self._run(reply, messages, sync_backend()))

    async def run_pending(self, messages: list[Any]) -> None:
        """Gives a result to each call that `messages` ends with and that lacks one. Call it before the loop.

        In the resume of a run that was waiting for an answer to one of those calls, it runs them, so that the model
        need not be asked again. Otherwise nothing is known of them, and each is told as one that may have happened.
        """
        await self._run_pending(messages, async_backend())

    def run_pending_sync(self, messages: list[Any]) -> None:
        drive(self._run_pending(messages, sync_backend()))

    async def _run_pending(self, messages: list[Any], host: Backend) -> None:
        requests, position = self._last_turn(messages)
        results = {each.id: each.content for each in self._history(messages[position:]) if isinstance(each, Answered)}
        control = None if is_unguarded() else RunControl(self._policy.run())
        asked = {(question.call_id, question.name) for question in (control.earlier_questions if control else ())}
        # A history doesn't show whether its last reply was cut off. That one of its calls got to ask shows it was not.
        if control is not None and any((request.id, request.name) in asked for request in requests):
            unstarted = (None, NEVER_STARTED.text, NEVER_STARTED.flagged)
            pending = [request for request in requests if results.get(request.id) in unstarted]
            await self._run_calls(pending, messages, host, control, partial(self._replace, messages, position))
        else:
            unknown = [(request, MAY_HAVE_HAPPENED) for request in requests if request.id not in results]
            self._replace(messages, position, unknown)

    def _replace(self, messages: list[Any], position: int, results: Results) -> None:
        if results:
            messages[position:] = self._merged(messages[position:], results)

    async def _run(self, reply: Any, messages: list[Any], host: Backend) -> list[Any]:
        control = None if is_unguarded() else RunControl(self._policy.run())
        if not isinstance(messages, list):
            raise TypeError(f"The results are appended to messages, so that must be a list, not {type(messages)}.")
        if not (requests := self._requests(reply, messages)):
            return _Paused() if self._is_paused(reply) else []
        appended: list[Any] = []

        def keep(results: Results) -> None:
            appended.extend(self._messages(results) if results else ())
            messages.extend(appended)

        if control is None:
            keep([(request, await plainly(self._bound(request), host)) for request in requests])
        else:
            await self._run_calls(requests, messages, host, control, keep)
        return appended

    async def _run_calls(
        self,
        requests: list[Request],
        messages: list[Any],
        host: Backend,
        control: RunControl,
        keep: Callable[[Results], None],
    ) -> None:
        def history() -> Iterable[Asked | Answered]:
            return self._history(messages.copy())

        def job_for(request: Request) -> Job:
            call = Call(self._policy, Asked(request.id, request.name, request.arguments), history, reply=requests)
            return Job(call, request, partial(control.loop_for, host), self._functions.get(request.name))

        jobs = [job_for(request) for request in requests]
        # What follows a trigger must be judged in the phase that it leads to.
        ordered = any(request.series or request.name in control.model_triggers for request in requests)
        run_all, once = self._together if self._parallel and len(jobs) > 1 and not ordered else self._in_turn, Lock()

        def answer() -> None:
            if once.acquire(blocking=False):
                results = [(job, job.finish()) for job in jobs]
                keep([(job.request, result) for job, result in results if not job.awaits_resume])

        with nullcontext() if host.is_loop else at_the_latest_when_it_ends(self._policy.run(), answer):
            try:
                await run_all(jobs, host)
            finally:
                answer()

    async def _together(self, jobs: list[Job], host: Backend) -> None:
        for job in jobs:
            job.start(self._bound(job.request))
        for job in jobs:
            await host.wait(job.done)
        for job in jobs:
            job.raise_stop()

    async def _in_turn(self, jobs: list[Job], host: Backend) -> None:
        failed_series: set[str] = set()
        for job in jobs:
            series = job.request.series
            skipped = _refusal(f"{job.request.name} was not called, because an earlier call of {series} has failed.")
            job.start(skipped if series in failed_series else self._bound(job.request), here=not host.is_loop)
            await host.wait(job.done)
            job.raise_stop()
            if series is not None and job.finish().is_error:
                failed_series.add(series)

    def _bound(self, request: Request) -> partial[Any]:
        """The step with its arguments, or else a call that tells the model what is wrong."""
        name = request.name
        if request.cut_off:
            return _refusal(f"{name} was not called, because the reply was cut off or withdrawn.")
        if (run := active_run()) is not None and name in RunControl(run).model_triggers:
            return partial(run.choose_sync, name)
        if name not in self._steps:
            return _refusal(f"There is no tool called {name}.")
        if request.freeform:
            return partial(self._steps[name], request.arguments)
        try:
            return partial(self._steps[name], **self._parameters[name].converted(_object(request.arguments)))
        except TypeError as error:
            return _refusal(f"{name} was not called, as its arguments don't fit: {error}")

    def _is_paused(self, reply: Any) -> bool:
        """Whether the model must be asked again, though it calls no tool."""
        return False

    @abstractmethod
    def _name_in(self, schema: Any) -> str:
        """The name of its tool, namespace or toolset."""

    @abstractmethod
    def _trigger(self, name: str, description: str, schemas: list[Any]) -> Any:
        """A tool that takes no arguments, in the form of these schemas."""

    @abstractmethod
    def _requests(self, reply: Any, messages: list[Any]) -> list[Request]: ...

    @abstractmethod
    def _messages(self, results: Results) -> list[Any]: ...

    @abstractmethod
    def _last_turn(self, messages: list[Any]) -> tuple[list[Request], int]:
        """The calls of the last reply, if nothing but results follows it, and the position at which those begin."""

    @abstractmethod
    def _merged(self, earlier: list[Any], results: Results) -> list[Any]:
        """The messages of a reply's results, with these added, or in place of those for the same calls."""

    @abstractmethod
    def _history(self, messages: list[Any]) -> Iterable[Asked | Answered]: ...


def _refusal(message: str) -> partial[Any]:
    def refuse() -> None:
        raise StepError(message)

    return partial(refuse)


def _object(arguments: Any) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise TypeError("they are not a JSON object.")
    return arguments


def _by_name(functions: Iterable[Function] | Mapping[str, Function]) -> dict[str, Function]:
    if isinstance(functions, Mapping):
        return dict(functions)
    if not isinstance(functions, Iterable):
        raise TypeError(f"Give Tools a list of functions, or a dict of them by name, not {functions!r}.")
    named: dict[str, Function] = {}
    for function in functions:
        if not callable(function):
            raise TypeError(f"Give Tools the functions themselves, not {function!r}.")
        decorated = declaration_of(function)
        name = function_name(function) if decorated is None else decorated[1]
        if named.setdefault(name, function) is not function:
            raise ValueError(f"Two tools are called {name}. Give Tools a dict of them by name.")
    return named


def part(value: Any, name: str) -> Any:
    """Replies and messages are the SDK's objects, or dicts."""
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
