"""Checks a model's arguments against a function's signature, and converts them to the types that it declares."""

import inspect
import json
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from agentfsm.extension import signature_of


class Parameters:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._signature = signature_of(function)
        parameters, names = self._signature.parameters.values(), _names_around(function)
        self._adapters = {parameter.name: _adapter(parameter.annotation, names) for parameter in parameters}
        self._others = next((p for p in parameters if p.kind is p.VAR_KEYWORD), None)

    def converted(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Raises `TypeError`, with text for the model, if they don't fit."""
        self._signature.bind(**arguments)
        return {name: self._convert(name, value) for name, value in arguments.items()}

    def _convert(self, name: str, value: Any) -> Any:
        parameter = self._signature.parameters.get(name, self._others)
        assert parameter is not None
        adapter = self._adapters[parameter.name]
        if adapter is None or value is parameter.default is None:  # `limit: int = None` is often written.
            return value
        try:
            # As JSON, since a strict model takes a date or an enum as text only from there.
            return adapter.validate_json(json.dumps(value))
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, (name, *fault['loc'])))}: {fault['msg']}" for fault in error.errors())
            raise TypeError("; ".join(faults)) from None


def _adapter(annotation: Any, names: dict[str, Any]) -> TypeAdapter[Any] | None:
    """`None` where the annotation says nothing that could be checked, as one that only a type checker can find."""
    if annotation in (inspect.Parameter.empty, Any, "Any"):
        return None
    try:
        hints = get_type_hints(SimpleNamespace(__annotations__={"value": annotation}), names, include_extras=True)
        adapter = TypeAdapter(hints["value"])
    except NameError, AttributeError, ImportError, SyntaxError, PydanticUserError:
        return None
    return adapter if adapter.pydantic_complete else None


def _names_around(function: Callable[..., Any]) -> dict[str, Any]:
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _names_around(function.func)
    return getattr(function, "__globals__", None) or getattr(sys.modules.get(function.__module__), "__dict__", {})
