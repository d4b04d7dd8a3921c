"""What the user has declared about an agent's model and tools. An undeclared tool is a write."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypedDict, TypeVar, Unpack, cast

from agentfsm import NoActiveRun, Run
from agentfsm.extension import ModelOptions, ReadOptions, StepKind, WriteOptions, active_run, declaration_of, make_step

F = TypeVar("F", bound=Callable[..., Any])
Reads = Iterable[str] | Mapping[str, ReadOptions]
Writes = Iterable[str] | Mapping[str, WriteOptions]
_Declared = tuple[StepKind, dict[str, Any]]


class Declarations(TypedDict, total=False):
    """Tools are given by name: as a set, or as a dict from each name to the options of `fsm.read` or `fsm.write`."""

    reads: Reads
    writes: Writes
    model: ModelOptions


class Annotations(TypedDict, total=False):
    """What a tool says of itself."""

    read_only: bool
    idempotent: bool


class Policy:
    def __init__(
        self,
        declaring: str,
        running: str,
        control_flow: tuple[type[BaseException], ...] = (),
        /,
        **declarations: Unpack[Declarations],
    ) -> None:
        """`declaring` is the user's line, with `{}` for the declarations, and `running` is their line to run it.

        `control_flow` lists the framework's exceptions that show a write not to have been applied.
        """
        if unknown := [key for key in declarations if key not in Declarations.__annotations__]:
            raise TypeError(f"There is no option {unknown[0]!r}. Declare reads=, writes= or model=.")
        self._declaring, self._running, self.control_flow = declaring, running, control_flow
        self._model = _checked(StepKind.MODEL, "model", declarations.get("model", {}))
        reads = _tools(StepKind.READ, declarations.get("reads", ()))
        writes = _tools(StepKind.WRITE, declarations.get("writes", ()))
        if both := sorted(reads.keys() & writes.keys()):
            raise ValueError(f"{both[0]!r} is in both reads= and writes=. Take it out of one.")
        self._tools = reads | writes
        self.declared = self._tools.keys()

    def run(self) -> Run:
        run = active_run()
        if run is None:
            raise NoActiveRun(f"This agent is guarded, so it must be called in a run: {self._running}")
        return run

    def model(self, function: F, /, **defaults: Unpack[ModelOptions]) -> F:
        """`function` as a model step. The user's options come before the integration's `defaults`."""
        return cast(F, make_step(StepKind.MODEL, function, {"name": "model", **defaults, **self._model}))

    def tool(self, name: str, function: F) -> F:
        """`function` as the step that it is declared to be, unless it is one already."""
        return function if self.is_step(name, function) else cast(F, self.step(name, function))

    def is_step(self, name: str, function: object) -> bool:
        while declaration_of(function) is None and isinstance(function, partial):
            function = function.func
        if (decorated := declaration_of(function)) is None:
            return False
        kind, _ = decorated
        if self._tools.get(name) not in (None, (kind, {})):
            raise ValueError(f"{name} is decorated with fsm.{kind}, and declared otherwise. Keep one of the two.")
        return True

    def has_rules(self, name: str) -> bool:
        """Whether one of its options is a function of its arguments."""
        _, options = self._declaration(name, False)
        return any(callable(options.get(rule)) for rule in ("subject", "approve", "details"))

    def is_write(self, name: str, *, read_only: bool = False) -> bool:
        return self._declaration(name, read_only)[0] is StepKind.WRITE

    def _declaration(self, name: str, read_only: bool) -> _Declared:
        return self._tools.get(name) or (StepKind.READ if read_only else StepKind.WRITE, {})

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
        hint = None
        if name not in self._tools:
            line = self._declaring.format(f"reads={{{json.dumps(name, ensure_ascii=False)}}}")
            hint = f"{name} is undeclared, so it counts as a write. If it changes nothing, say so: {line}"
        return make_step(kind, function, {"name": name, **options}, stands_for=stands_for, origin=origin, hint=hint)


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
