"""A call's arguments, bound to their names."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from agentfsm.machine.signatures import signature_of

CONTEXT_OBJECTS: dict[type, Callable[[Any], object]] = {}
"""The classes that frameworks inject into tools, each with the function that gives an instance's data."""


def context_object(cls: type, data: Callable[[Any], object]) -> None:
    """Declares a class that a framework injects into tools. Of its instances, only `data(instance)` tells one call
    from another, and they are no part of a call's arguments. A `subject` or `details` may still name them.
    """
    CONTEXT_OBJECTS[cls] = data
    context_reader.cache_clear()


@lru_cache(maxsize=1024)
def context_reader(cls: type) -> Callable[[Any], object] | None:
    return next((CONTEXT_OBJECTS[base] for base in cls.__mro__ if base in CONTEXT_OBJECTS), None)


class Parameters:
    def __init__(self, function: Callable[..., Any], name: str, owner: object = None) -> None:
        """`owner` is the object that the function is a bound method of, if it is one."""
        self._name, self._owner = name, owner
        self._wanted_by: dict[int, list[str] | None] = {}
        self._signature = signature_of(function)
        parameters = list(self._signature.parameters.values())
        self._keywords = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None)
        defined_in = getattr(function, "__qualname__", "").rpartition(".")[0]
        is_method = owner is None and parameters and not defined_in.endswith("<locals>")
        self._class_name = defined_in if is_method else ""
        self._first = parameters[0].name if parameters else ""

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self._name}() was not called: {error}") from None
        bound.apply_defaults()
        named = dict(bound.arguments)
        if self._keywords:
            named.update(named.pop(self._keywords))
        chosen, objects = {}, []
        for name, value in named.items():
            if (reader := context_reader(type(value))) is not None:  # type: ignore[arg-type]
                objects.append(reader(value))
            elif name == self._first and self._is_instance(value):
                objects.append(value)
            else:
                chosen[name] = value
        if self._owner is not None:
            named.setdefault("self", self._owner)
        return Arguments(self, bound, named, chosen, objects)

    def wanted_by(self, option: Callable[..., Any]) -> list[str] | None:
        """The parameter names of the tool's `subject`, `details` or `approve`, which live as long as this object."""
        if id(option) not in self._wanted_by:
            self._wanted_by[id(option)] = _keyword_names(option)
        return self._wanted_by[id(option)]

    def _is_instance(self, value: Any) -> bool:
        """Whether the value is the class that the function was defined in, or an instance of it."""
        cls = value if isinstance(value, type) else type(value)
        return bool(self._class_name) and any(base.__qualname__ == self._class_name for base in cls.__mro__)


class Arguments:
    __slots__ = ("_bound", "_named", "_parameters", "chosen", "objects")

    def __init__(
        self,
        parameters: Parameters,
        bound: inspect.BoundArguments,
        named: dict[str, Any],
        chosen: dict[str, Any],
        objects: list[Any],
    ) -> None:
        self._parameters, self._bound, self._named = parameters, bound, named
        self.chosen = chosen
        """By name, without `self` and what a framework injects."""
        self.objects = objects
        """`self`, and the data of each context object."""

    def give_to(self, function: Callable[..., Any]) -> Any:
        """Calls a `subject`, `details` or `approve` with the arguments that it names, or else with all of them."""
        wanted = self._parameters.wanted_by(function)
        if wanted is not None and all(name in self._named for name in wanted):
            return function(**{name: self._named[name] for name in wanted})
        return function(*self._bound.args, **self._bound.kwargs)


def _keyword_names(function: Callable[..., Any]) -> list[str] | None:
    parameters = signature_of(function).parameters.values()
    plain = all(p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters)
    return [p.name for p in parameters] if plain else None
