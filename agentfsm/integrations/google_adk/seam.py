"""Wraps a call from a plugin, which ADK only calls before and after.

Answering in a call's place would skip the agent's own callbacks and confirmations. So the "before" callback announces
the call, and the method that ADK goes on to call is decorated to hand an announced call over. Any other call passes
through it untouched.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

Method = Callable[..., Any]

_ANNOUNCED: ContextVar[tuple[tuple[object, ...], Method] | None] = ContextVar("agentfsm.announced", default=None)


def announce(cls: type, name: str, known_by: tuple[object, ...], instead: Method) -> None:
    """A call with all of `known_by` among its arguments becomes `instead(method, *args, **kwargs)`."""
    owner = next(base for base in cls.__mro__ if name in vars(base))
    if not hasattr(method := vars(owner)[name], "__hands_over__"):
        setattr(owner, name, _handing_over(method))
    _ANNOUNCED.set((known_by, instead))


@contextmanager
def handed_over() -> Iterator[None]:
    """Around the method itself, which may call its base class or another model with the same arguments."""
    token = _ANNOUNCED.set(None)
    try:
        yield
    finally:
        _ANNOUNCED.reset(token)


def _handing_over(method: Method) -> Method:
    @wraps(method)
    def decorated(*args: Any, **kwargs: Any) -> Any:
        if (announced := _ANNOUNCED.get()) is not None:
            known_by, instead = announced
            if set(map(id, known_by)) <= set(map(id, (*args, *kwargs.values()))):
                return instead(method, *args, **kwargs)
        return method(*args, **kwargs)

    decorated.__hands_over__ = True  # type: ignore[attr-defined]
    return decorated
