"""The parameters of the user's functions."""

# ruff: noqa: TID251

import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any

_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)


def signature_of(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """An annotation that only a type checker can resolve stays a `ForwardRef`, where `inspect` would raise."""
    try:
        return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF)
    except ValueError:  # Some built-in functions have none.
        return _ANY_ARGUMENTS


def takes_one_argument(function: Any) -> bool:
    try:
        signature_of(function, follow_wrapped=False).bind(None)
    except TypeError:
        return False
    return True
