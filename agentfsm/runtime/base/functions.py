"""What can be told about a callable without calling it."""

import inspect
from functools import partial
from types import FunctionType
from typing import Any


def underlying(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    return function


def function_name(function: Any) -> str:
    function = underlying(function)
    return getattr(function, "__name__", None) or type(function).__name__


def yields(function: Any) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def is_async(function: Any) -> bool:
    function = underlying(function)
    if type(function) is FunctionType:
        return inspect.iscoroutinefunction(function)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
