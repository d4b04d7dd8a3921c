"""For a hand-written loop: runs a reply's tool calls, and appends their results however that ends."""

from __future__ import annotations

import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import anyio

from agentfsm import StepError
from agentfsm.extension import (
    Backend,
    RunControl,
    Signal,
    async_backend,
    declaration_of,
    drive,
    function_name,
    is_async,
    is_unguarded,
    sync_backend,
    yields,
)
from agentfsm.integrations.core.arguments import Parameters
from agentfsm.integrations.core.calls import Call
from agentfsm.integrations.core.history import Answered, Asked
from agentfsm.integrations.core.policy import NotAppliedErrors, Policy, Reads, Writes
from agentfsm.integrations.core.results import MAY_HAVE_HAPPENED, NEVER_STARTED, Result

Function = Callable[..., Any]


class Request(NamedTuple):
    """A tool call as the model made it."""

    id: str
    name: str
    arguments: Any
    """A dict or its JSON text. For a `freeform` tool, the one argument."""
    freeform: bool = False
    cut_off: bool = False
    """Its reply has not ended in a way that shows the call to be whole and meant."""
    copied: Mapping[str, Any] = MappingProxyType({})
    """The fields that its result must repeat."""
    series: str | None = None
    """The calls of one series, such as a browser's, run in order, and none runs after one has failed."""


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
            pending = [each for each in requests if results.get(each.id, NEVER_STARTED.text) == NEVER_STARTED.text]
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
            keep([(request, await _plainly(self._bound(request), host)) for request in requests])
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

        def job_for(request: Request) -> _Job:
            call = Call(self._policy, Asked(request.id, request.name, request.arguments), history, reply=requests)
            return _Job(call, request, partial(control.loop_for, host), self._functions.get(request.name))

        jobs = [job_for(request) for request in requests]
        try:
            if self._parallel and len(jobs) > 1 and not any(request.series for request in requests):
                await self._together(jobs, host)
            else:
                await self._in_turn(jobs, host)
        finally:
            results = [(job, job.finish()) for job in jobs]
            keep([(job.request, result) for job, result in results if not job.awaits_resume])

    async def _together(self, jobs: list[_Job], host: Backend) -> None:
        for job in jobs:
            job.start(self._bound(job.request))
        for job in jobs:
            await host.wait(job.done)
        for job in jobs:
            job.raise_stop()

    async def _in_turn(self, jobs: list[_Job], host: Backend) -> None:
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


class _Job:
    """One call, in a task or thread of its own, so that nothing that a sibling does can cancel it."""

    _stop: BaseException | None = None
    _result: Result | None = None

    def __init__(self, call: Call, request: Request, loop: Callable[[], Backend], function: Function | None) -> None:
        self._call = call
        self._loop = loop
        self._function = function
        self._threads = self._host = call.control.threads()
        self.request = request
        self.done = Signal()

    def start(self, invoke: partial[Any], *, here: bool = False) -> None:
        """With `here`, a sync function runs on this thread, where it finds the caller's transaction and connections."""
        if is_async(inspect.unwrap(invoke.func)):
            self._spawn(invoke, self._loop())
        elif here:
            drive(self._body(invoke))
        else:
            self._spawn(invoke, self._threads)

    def _spawn(self, invoke: Callable[[], Any], host: Backend) -> None:
        self._host = host
        host.spawn(partial(self._body, invoke))

    async def _body(self, invoke: Callable[[], Any]) -> None:
        try:
            with self._call.serving(self._function):
                value = invoke()
                if inspect.isawaitable(value) and not self._host.is_loop:  # As from a lambda, which looks sync.
                    return self._spawn(lambda: value, self._loop())
                self._result = Result(await value if inspect.isawaitable(value) else value)
        except Exception as error:
            self._result = Result.of_error(error)
        except BaseException as error:
            self._stop = error
        return self.done.set()

    @property
    def awaits_resume(self) -> bool:
        return self._call.awaits_resume

    def raise_stop(self) -> None:
        if self._stop is not None:
            raise self._stop

    def finish(self) -> Result:
        return self._result or self._call.result()


async def _plainly(invoke: Callable[[], Any], host: Backend) -> Result:
    async def awaited(value: Any) -> Any:
        return await value

    try:
        if inspect.isawaitable(value := invoke()):
            value = await value if host.is_loop else anyio.run(awaited, value)
    except Exception as error:
        return Result.of_error(error)
    return Result(value)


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
