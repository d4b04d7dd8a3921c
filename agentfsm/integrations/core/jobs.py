"""How each call of a hand-written loop is run: in a task, on a thread of its own, or on its caller's."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import anyio

from agentfsm import Observer, Run
from agentfsm.extension import (
    Backend,
    Signal,
    drive,
    is_async,
)
from agentfsm.integrations.core.calls import Call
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
    """Its reply has not ended in a way that shows the call to be whole and meant."""
    copied: Mapping[str, Any] = frozendict()
    """The fields that its result must repeat."""
    series: str | None = None
    """The calls of one series, such as a browser's, run in order, and none runs after one has failed."""


class Job:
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


async def plainly(invoke: Callable[[], Any], host: Backend) -> Result:
    async def awaited(value: Any) -> Any:
        return await value

    try:
        if inspect.isawaitable(value := invoke()):
            value = await value if host.is_loop else anyio.run(awaited, value)
    except Exception as error:
        return Result.of_error(error)
    return Result(value)


class _Owed(Observer):
    """One for each run, since an observer can't be removed."""

    def __init__(self) -> None:
        self.actions: dict[Callable[[], None], Run] = {}

    def run_ended(self, run: Run) -> None:
        for action, owner in self.actions.copy().items():
            if owner is run:
                action()


_owed: WeakKeyDictionary[Run, _Owed] = WeakKeyDictionary()


@contextmanager
def at_the_latest_when_it_ends(run: Run, action: Callable[[], None]) -> Iterator[None]:
    """A tool may hold this thread past the run's end. Then `action` is called at that end, under the run's lock."""
    if (owed := _owed.setdefault(run, new := _Owed())) is new:
        run.observe(owed)
    owed.actions[action] = run
    try:
        yield
    finally:
        del owed.actions[action]
