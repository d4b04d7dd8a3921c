"""An agent's arguments and its answer travel as JSON, and are rebuilt from its annotations."""

import inspect
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from agentfsm.extension import dumps, from_data, function_name

_MOST_ARGUMENTS = 1_000_000
"""Characters of JSON. Temporal refuses an input of more than 2 MB."""


class TypedAgent:
    def __init__(self, agent: Callable[..., Any]) -> None:
        self._agent = agent
        self.name = function_name(agent)
        try:
            self._signature = inspect.signature(agent, eval_str=True)  # noqa: TID251
        except NameError as error:
            raise TypeError(f"The annotations of {self.name} can't be read: {error}. Import it at run time.") from None

    def encode(self, args: Sequence[Any]) -> list[Any]:
        """Refuses what a worker would not get back as it was, such as "19" for an `int`."""
        try:
            text = dumps(args)
        except TypeError as error:
            raise TypeError(f"The arguments of {self.name} travel as JSON, and {error}.") from None
        if len(text) > _MOST_ARGUMENTS:
            raise ValueError(f"The arguments take {len(text):,} characters, and the limit is {_MOST_ARGUMENTS:,}.")
        arguments: list[Any] = json.loads(text)
        for number, (given, data, rebuilt) in enumerate(zip(args, arguments, self.bind(arguments).args, strict=True)):
            if rebuilt != given and _as_data(rebuilt) != data:
                raise TypeError(f"Argument {number + 1} of {self.name} is not of the type that it declares.")
        return arguments

    def bind(self, arguments: list[Any]) -> partial[Any]:
        try:
            bound = self._signature.bind(*arguments)
        except TypeError as error:
            raise TypeError(f"The arguments don't fit {self.name}: {error}.") from None
        for name, data in bound.arguments.items():
            parameter = self._signature.parameters[name]
            declared = _declared(parameter.annotation)
            try:
                many = parameter.kind is parameter.VAR_POSITIONAL
                bound.arguments[name] = [from_data(d, declared) for d in data] if many else from_data(data, declared)
            except Exception as error:
                raise TypeError(f"The argument {name} of {self.name} can't be read as {declared}.") from error
        return partial(self._agent, *bound.args)

    def answer(self, text: str) -> Any:
        """Plain data if it is not of the declared type, as a value given to `run.stop` need not be."""
        data, declared = json.loads(text), _declared(self._signature.return_annotation)
        with suppress(Exception):
            rebuilt = from_data(data, declared)
            if _same_shape(_as_data(rebuilt), data):
                return rebuilt
        return data


def _declared(annotation: Any) -> Any:
    return Any if annotation is inspect.Signature.empty else annotation


def _as_data(value: Any) -> Any:
    return json.loads(dumps(value))


def _same_shape(one: Any, other: Any) -> bool:
    """cattrs makes an `int` of "19" and a `list` of a dict. Containers may differ, as sets do in their order."""
    return bool(one == other) or (isinstance(one, list | dict) and type(one) is type(other))
