"""Wraps a call from a plugin, which ADK only calls before and after.

Answering in a call's place would skip the agent's own callbacks and confirmations. So the "before" callback announces
the call, and the method that ADK goes on to call is decorated to hand an announced call over. Any other call passes
through it untouched. That is done on the class: ADK copies tools, and a copy would take a wrapper of the instance
along, still bound to the original.
"""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from agentfsm.integrations.core.seams import Method, intercept, setting

_ANNOUNCED: ContextVar[tuple[tuple[object, ...], Method] | None] = ContextVar("agentfsm.announced", default=None)


def announce(cls: type, name: str, known_by: tuple[object, ...], instead: Method) -> None:
    """A call with all of `known_by` among its arguments becomes `instead(method, *args, **kwargs)`."""
    intercept(cls, name, _hand_over)
    _ANNOUNCED.set((known_by, instead))


def handed_over() -> AbstractContextManager[None]:
    """Around the method itself, which may call its base class or another model with the same arguments."""
    return setting(_ANNOUNCED, None)


def _hand_over(method: Method, /, *args: Any, **kwargs: Any) -> Any:
    if (announced := _ANNOUNCED.get()) is not None:
        known_by, instead = announced
        if set(map(id, known_by)) <= set(map(id, (*args, *kwargs.values()))):
            return instead(method, *args, **kwargs)
    return method(*args, **kwargs)
