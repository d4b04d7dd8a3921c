"""For what a framework offers no public hook for."""

import threading
from annotationlib import Format, get_annotations
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from importlib import import_module, metadata
from inspect import iscoroutinefunction
from typing import Any

Method = Callable[..., Any]

_decorating = threading.Lock()


def require(package: str, versions: str, names: dict[str, str]) -> None:
    """Checks that a framework has the private names that we use, so that an upgrade can't switch the guard off.

    `names` gives those of each `"module"` or `"module:Class"`, separated by spaces.
    """
    for place, wanted in names.items():
        module, _, cls = place.partition(":")
        try:
            owner = getattr(import_module(module), cls) if cls else import_module(module)
        except ImportError, AttributeError:
            owner = None
        if missing := [name for name in wanted.split() if not _has(owner, name)]:
            raise ImportError(
                f"agentfsm supports {package}{versions}. Version {metadata.version(package)} has no {missing[0]} in "
                f"{place}, so install a supported one."
            )


def _has(owner: object, name: str) -> bool:
    """An attribute of instances shows in a class's annotations, or among the names that its `__init__` uses."""
    for cls in getattr(owner, "__mro__", ()):
        code = getattr(vars(cls).get("__init__"), "__code__", None)
        if name in get_annotations(cls, format=Format.FORWARDREF) or name in getattr(code, "co_names", ()):
            return True
    return hasattr(owner, name)


def intercept(cls: type, name: str, instead: Method) -> None:
    """Has each call of a method become `instead(method, self, ...)`, which must pass an unguarded call straight on.

    This is the last resort, for instances that we never see, such as an agent that a tool calls.
    """
    owner = next(base for base in cls.__mro__ if name in vars(base))
    with _decorating:
        if hasattr(method := vars(owner)[name], "__agentfsm_intercepted__"):
            return

        def called(*args: Any, **kwargs: Any) -> Any:
            return instead(method, *args, **kwargs)

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            return await instead(method, *args, **kwargs)

        intercepted = wraps(method)(awaited if iscoroutinefunction(method) else called)
        vars(intercepted)["__agentfsm_intercepted__"] = True
        setattr(owner, name, intercepted)


@contextmanager
def setting[T](variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
