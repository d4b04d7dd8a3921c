"""What the user has declared about an agent's model and tools. An undeclared tool is a write."""

import json
import logging
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from functools import partial
from types import FunctionType
from typing import Any, TypedDict, Unpack, cast
from weakref import WeakKeyDictionary

from agentfsm import NoActiveRun, Run
from agentfsm.extension import (
    ModelOptions,
    ReadOptions,
    StepKind,
    WriteOptions,
    active_run,
    declaration_of,
    is_async,
    make_step,
)
from agentfsm.integrations.core.refusals import Errors, turns_down

Reads = Iterable[str] | Mapping[str, ReadOptions]
Writes = Iterable[str] | Mapping[str, WriteOptions]
NotAppliedErrors = type[BaseException] | Iterable[type[BaseException]]
_Declared = tuple[StepKind, dict[str, Any]]

_log = logging.getLogger("agentfsm")

_ALIKE = 0.8
"""How much of two names must match for one to be taken for a misspelling of the other."""


class Declarations(TypedDict, total=False):
    """Tools are given by name: as a set, or as a dict from each name to the options of `fsm.read` or `fsm.write`."""

    reads: Reads
    writes: Writes
    model: ModelOptions
    not_applied: NotAppliedErrors
    """Errors that show, for any of the tools, that it applied nothing."""


class Annotations(TypedDict, total=False):
    """What a tool says of itself."""

    read_only: bool
    idempotent: bool


class Policy:
    def __init__(
        self, declaring: str, running: str, signals: Errors = (), /, **declarations: Unpack[Declarations]
    ) -> None:
        """`declaring` is the user's line, with `{}` for the declarations, and `running` is their line to run it.

        `signals` are the framework's exceptions with which a tool answers the model, or pauses, instead of acting.
        """
        if unknown := [key for key in declarations if key not in Declarations.__annotations__]:
            raise TypeError(f"There is no option {unknown[0]!r}. Declare reads=, writes=, model= or not_applied=.")
        self._declaring, self._running, self._signals = declaring, running, signals
        self._model = _checked(StepKind.MODEL, "model", declarations.get("model", {}))
        self._not_applied = _errors(declarations.get("not_applied", ()))
        reads = _tools(StepKind.READ, declarations.get("reads", ()))
        writes = _tools(StepKind.WRITE, declarations.get("writes", ()))
        if both := sorted(reads.keys() & writes.keys()):
            raise ValueError(f"{both[0]!r} is in both reads= and writes=. Take it out of one.")
        self._tools = reads | writes
        self.declared = self._tools.keys()
        self._steps: WeakKeyDictionary[object, dict[object, Callable[..., Any]]] = WeakKeyDictionary()
        self._unmatched = frozenset(self._tools)
        self._warned_of: frozenset[str] = frozenset()

    def run(self) -> Run:
        run = active_run()
        if run is None:
            raise NoActiveRun(f"This agent is guarded, so it must be called in a run: {self._running}")
        return run

    def check_names(self, tools: Iterable[str]) -> None:
        """Call it with the agent's tools before each model call, and so before any write is sent.

        A declared name that is not among them may belong to an agent that is yet to be called. So it is an error only
        if it would leave a tool of nearly that name without its options, and otherwise a warning, given once.
        """
        if not self._unmatched:
            return
        names = list(tools)
        self._unmatched = self._unmatched.difference(names)
        undeclared = [name for name in names if name not in self._tools]
        for name in sorted(self._unmatched):
            near = [tool for tool in undeclared if tool.endswith((f".{name}", f"_{name}"))]
            near += get_close_matches(name, undeclared, n=1, cutoff=_ALIKE)
            if near and self.is_write(name):
                raise ValueError(
                    f"{name!r} is in writes=, but the agent's tool is called {near[0]!r}. Mend the name or, if these "
                    f"are two tools, declare {near[0]!r} too."
                )
            if name not in self._warned_of:
                self._warned_of |= {name}
                guess = f" Did you mean {near[0]!r}?" if near else ""
                _log.warning("%r is declared, but no tool so far has that name.%s", name, guess)

    def model[F: Callable[..., Any]](self, function: F, /, **defaults: Unpack[ModelOptions]) -> F:
        """`function` as a model step. The user's options come before the integration's `defaults`."""
        return cast(
            F, make_step(StepKind.MODEL, function, {"name": "model", **_placed(function), **defaults, **self._model})
        )

    def tool[F: Callable[..., Any]](self, name: str, function: F) -> F:
        """`function` as the step that it is declared to be, unless it is one already."""
        return function if self.is_step(name, function) else cast(F, self.step(name, function))

    def is_step(self, name: str, function: object) -> bool:
        if (kind := _decorated_as(function)) is None:
            return False
        if self._tools.get(name) not in (None, (kind, {})):
            raise ValueError(f"{name} is decorated with fsm.{kind}, and declared otherwise. Keep one of the two.")
        return True

    def is_write(self, name: str, function: object = None, *, read_only: bool = False) -> bool:
        return (_decorated_as(function) or self._declaration(name, read_only)[0]) is StepKind.WRITE

    def is_declared(self, name: str, function: object) -> bool:
        return name in self._tools or _decorated_as(function) is not None

    def has_rules(self, name: str) -> bool:
        """Whether one of its options is a function of its arguments."""
        _, options = self._declaration(name, False)
        return any(callable(options.get(rule)) for rule in ("subject", "approve", "details"))

    def turns_down(self, name: str, error: BaseException, declared: bool, handling: BaseException | None) -> bool:
        """Whether this error of a tool shows that it applied nothing. Only an undeclared one is taken at its word."""
        _, options = self._declaration(name, False)
        signals = (*self._signals, *self._not_applied, *_errors(options.get("not_applied") or ()))
        return isinstance(error, self._not_applied) or turns_down(error, signals, declared=declared, handling=handling)

    def step(
        self,
        name: str,
        function: Callable[..., Any],
        *,
        stands_for: Callable[..., Any] | None = None,
        origin: str = "",
        read_only: bool = False,
        idempotent: bool = False,
    ) -> Callable[..., Any]:
        """`read_only` and `idempotent` are the tool's own annotations. What the user has declared comes first."""
        kind, options = self._declaration(name, read_only)
        if idempotent and kind is StepKind.WRITE:
            options = {"idempotent": True, **options}
        hint = None if name in self._tools else self._hint(name)
        options = {"name": name, **_placed(function), **options}
        return make_step(kind, function, options, stands_for=stands_for, origin=origin, hint=hint)

    def step_for_a_call(
        self,
        name: str,
        forward: Callable[..., Any],
        *,
        function: Callable[..., Any] | None = None,
        origin: str = "",
        read_only: bool = False,
        idempotent: bool = False,
    ) -> Callable[..., Any]:
        """Making a step costs more than calling it, so one serves all the calls that it would be made alike for.

        A read has no identity. A plain function's is fixed, while a method's is read from its object each time.
        """
        make = partial(self.step, name, forward, origin=origin, read_only=read_only, idempotent=idempotent)
        owner = function if self.is_write(name, read_only=read_only) else forward
        if not isinstance(owner, FunctionType):
            return make(stands_for=function)
        steps, key = self._steps.setdefault(owner, {}), (name, forward, idempotent)
        return steps.get(key) or steps.setdefault(key, make(stands_for=function))

    def _declaration(self, name: str, read_only: bool) -> _Declared:
        return self._tools.get(name) or (StepKind.READ if read_only else StepKind.WRITE, {})

    def _hint(self, name: str) -> str:
        quoted = json.dumps(name, ensure_ascii=False)
        line = self._declaring.format(f"writes={{{quoted}: {{...}}}}")
        return (
            f"{name} is undeclared, so it counts as a write. Its options go in {line}. "
            f"Only a tool that changes nothing belongs in reads={{{quoted}}}."
        )


def _placed(function: Callable[..., Any]) -> dict[str, Any]:
    """Async code gets a task of its own, so that the framework can unwind and save its history though a tool hangs."""
    return {"thread": "own"} if is_async(function) else {}


def _decorated_as(function: object) -> StepKind | None:
    while declaration_of(function) is None and isinstance(function, partial):
        function = function.func
    declaration = declaration_of(function)
    return None if declaration is None else declaration[0]


def _tools(kind: StepKind, given: Any) -> dict[str, _Declared]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [None]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f'{kind}s= takes the names of tools, as in {kind}s={{"a_tool"}}, not {given!r}.')
    options = given if isinstance(given, Mapping) else {}
    return {name: (kind, _checked(kind, name, options.get(name, {}))) for name in cast(list[str], names)}


def _checked(kind: StepKind, name: str, options: Any) -> dict[str, Any]:
    """A bad option is refused where it is written, and not at the tool's first call."""
    if not isinstance(options, Mapping):
        raise TypeError(f'The options of {name} must be a dict, such as {{"timeout": 10}}, not {options!r}.')
    if options:
        make_step(kind, _checked, options)
    return dict(options)


def _errors(given: Any) -> Errors:
    errors = tuple(given) if isinstance(given, tuple | list | set | frozenset) else (given,)
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in errors):
        raise TypeError(f"not_applied must be an exception type or a tuple of them, not {given!r}.")
    return errors
