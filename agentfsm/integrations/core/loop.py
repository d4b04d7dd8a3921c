"""For a hand-written loop: runs a reply's tool calls in parallel, and appends their results however that ends."""

from __future__ import annotations

import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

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
    sync_backend,
    yields,
)
from agentfsm.integrations.core.calls import Call
from agentfsm.integrations.core.policy import Policy, Reads, Writes
from agentfsm.integrations.core.results import Result

Function = Callable[..., Any]


class Request(NamedTuple):
    """A tool call as the model made it."""

    id: str
    name: str
    arguments: Any
    """A dict or its JSON text. For a `freeform` tool, the one argument."""
    freeform: bool = False
    cut_off: bool = False


class Loop(ABC):
    def __init__(
        self, functions: Iterable[Function] | Mapping[str, Function], /, *, reads: Reads = (), writes: Writes = ()
    ) -> None:
        self._policy = Policy(
            "Tools(functions, {})", "await fsm.Run().execute(your_loop, ...)", reads=reads, writes=writes
        )
        self._steps = {name: self._policy.tool(name, function) for name, function in _by_name(functions).items()}
        for name, step in self._steps.items():
            if yields(step):
                raise TypeError(f"{name} is a generator, so a call would not run it. Have it return its result.")
        if unknown := sorted(self._policy.declared - self._steps.keys()):
            raise ValueError(f"{unknown[0]!r} is declared, but the tools are: {', '.join(self._steps)}.")

    async def run(self, reply: Any, messages: list[Any]) -> list[Any]:
        """Runs the reply's tool calls, and appends a result for each to `messages`, even if the run stops meanwhile.

        Returns what it has appended, which is nothing if the reply calls no tool.
        """
        return await self._run(reply, messages, async_backend())

    def run_sync(self, reply: Any, messages: list[Any]) -> list[Any]:
        return drive(self._run(reply, messages, sync_backend()))

    async def _run(self, reply: Any, messages: list[Any], host: Backend) -> list[Any]:
        control, requests = RunControl(self._policy.run()), self._requests(reply)
        if not isinstance(messages, list):
            raise TypeError(f"The results are appended to messages, so that must be a list, not {type(messages)}.")

        def history() -> Iterable[tuple[str, Any]]:
            return self._history(messages.copy())

        loop = partial(control.loop_for, host)
        jobs = [_Job(Call(self._policy, request.name, request.id, history), request, loop) for request in requests]
        try:
            for job in jobs:
                job.start(self._steps.get(job.request.name))
            for job in jobs:
                await host.wait(job.done)
        finally:
            results = self._messages([(job.request, job.finish()) for job in jobs]) if jobs else []
            messages.extend(results)
        for job in jobs:
            if job.stop is not None:
                raise job.stop
        return results

    @abstractmethod
    def _requests(self, reply: Any) -> list[Request]: ...

    @abstractmethod
    def _messages(self, results: list[tuple[Request, Result]]) -> list[Any]: ...

    @abstractmethod
    def _history(self, messages: list[Any]) -> Iterable[tuple[str, Any]]: ...


class _Job:
    """One call, in a task or thread of its own, so that nothing that a sibling does can cancel it."""

    stop: BaseException | None = None
    _result: Result | None = None
    _task: Any = None

    def __init__(self, call: Call, request: Request, loop: Callable[[], Backend]) -> None:
        self._call = call
        self._loop = loop
        self._threads = self._host = call.control.threads()
        self.request = request
        self.done = Signal()

    def start(self, step: Function | None) -> None:
        host = self._loop() if step is not None and is_async(inspect.unwrap(step)) else self._threads
        self._spawn(partial(_invoke, step, self.request), host)

    def _spawn(self, invoke: Callable[[], Any], host: Backend) -> None:
        self._task, self._host = None, host
        host.spawn(partial(self._body, invoke))

    async def _body(self, invoke: Callable[[], Any]) -> None:
        self._task = self._host.current_task()
        try:
            with self._call.serving():
                value = invoke()
                if inspect.isawaitable(value) and not self._host.is_loop:  # As from a lambda, which looks sync.
                    return self._spawn(lambda: value, self._loop())
                self._result = Result(await value if inspect.isawaitable(value) else value)
        except Exception as error:
            self._result = Result.of_error(error)
        except BaseException as error:
            self.stop = error
        self._task = None
        return self.done.set()

    def finish(self) -> Result:
        result, task = self._result or self._call.result(), self._task
        if task is not None:
            self._host.interrupt(task)
        return result


def _invoke(step: Function | None, request: Request) -> Any:
    name, arguments = request.name, request.arguments
    if step is None:
        raise StepError(f"There is no tool called {name}.")
    if request.cut_off:
        raise StepError(f"{name} was not called, because the reply was cut off before this call was complete.")
    if request.freeform:
        return step(arguments)
    try:
        arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise StepError(f"{name} was not called, because its arguments are not a JSON object.")
    return step(**arguments)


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
