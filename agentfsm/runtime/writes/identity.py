"""What makes two calls of a write the same: the function, its arguments, and the data in the objects that it acts on.

Nothing here goes by a parameter's name. It all runs outside the run's lock, since it calls the user's code.
"""

import inspect
import sys
from annotationlib import Format, ForwardRef
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import PurePath
from typing import Any, NamedTuple, get_type_hints

from agentfsm.machine.effects import Effect
from agentfsm.runtime.base.functions import underlying
from agentfsm.runtime.steps.arguments import Arguments, Parameters
from agentfsm.runtime.steps.spec import Spec
from agentfsm.runtime.writes.closures import closure_of, labels_of
from agentfsm.runtime.writes.readable import (
    Unreadable,
    canonical,
    digest,
    digest_of_data,
    equal_to_nothing,
    record_classes,
    target_digest,
)


class Identity(NamedTuple):
    function: str
    digest: str
    target: str
    """A digest of the objects that it acts on. If its arguments hold records, a slash and their classes' follow."""

    def may_settle(self, effect: Effect) -> bool:
        """Whether this function's lookup or compensation speaks for that write."""
        return effect.function in ("", self.function)

    def acts_on_the_same(self, effect: Effect) -> bool:
        return self.may_settle(effect) and effect.target.partition("/")[0] == self.target.partition("/")[0]

    def is_same(self, effect: Effect) -> bool:
        return effect.digest == self.digest and effect.target == self.target and self.may_settle(effect)


class WriteTool:
    """A function that has been declared a write, with what is known of it before any call."""

    def __init__(
        self, spec: Spec, *, label: str, stands_for: Any = None, origin: str = "", hint: str | None = None
    ) -> None:
        """`label` is digested with each call's arguments. Stored digests depend on it, so it must not change."""
        self.spec, self.hint, self._label = spec, hint, label
        own = spec.function if stands_for is None else stands_for
        owner, self._objects, self._closure, self._function = _examine(own, origin)
        self.parameters = Parameters(spec.function, spec.name, owner)
        self.lookup_function = "" if spec.reconcile is None else lookup_digest(spec.reconcile)

    def made(self, effect: Effect) -> bool:
        return effect.tool_name == self.spec.name and Identity(self._function, "", "").may_settle(effect)

    @cached_property
    def result_type(self) -> Any:
        """It is read at the first call, since the annotation may name a class that is defined after the function."""
        try:
            hints = get_type_hints(inspect.unwrap(underlying(self.spec.function)), format=Format.FORWARDREF)
        except TypeError:
            return Any
        declared = hints.get("return", Any)
        return Any if isinstance(declared, ForwardRef) else declared

    def digest_of(self, arguments: Arguments) -> str | None:
        try:
            return digest(self._label, arguments.chosen)
        except Unreadable:
            return None

    def identify(self, arguments: Arguments) -> Identity:
        objects = self._objects + arguments.objects
        target = target_digest([self._closure, objects]) if objects else self._closure
        try:
            of_arguments, classes = digest(self._label, arguments.chosen), record_classes(arguments.chosen)
        except Unreadable, RecursionError:
            return Identity(self._function, equal_to_nothing(), target)
        return Identity(self._function, of_arguments, f"{target}/{digest_of_data(classes)}" if classes else target)

    def subject_of(self, arguments: Arguments) -> Any:
        if self.spec.subject is None:
            return None
        subject = arguments.give_to(self.spec.subject)
        try:
            data = canonical(subject)
        except Unreadable:
            message = (
                f"{self.spec.name} was not called: its subject is a {type(subject).__name__} with no readable value."
            )
            raise TypeError(f"{message} Have subject= return an id, such as a string or a number.") from None
        if data is None and self.spec.once:
            raise ValueError(f"{self.spec.name} was not called: it has once=, and its subject is None. Return an id.")
        return data

    def scope_of(self, subject: Any, conversation: str | None, run_id: str) -> str:
        within = [None, None] if self.spec.once else [conversation, None if conversation else run_id]
        return digest_of_data([*within, self.spec.name, _loosely(subject)])


def _examine(own: Any, origin: str) -> tuple[Any, list[Any], str, str]:
    """The object that it is a method of, all that it is bound to, a digest of its closure, and one of the function."""
    function = underlying(own)
    owner = getattr(function, "__self__", None) if inspect.isroutine(function) else function
    owner = None if inspect.ismodule(owner) else owner
    objects = [*(own.args if isinstance(own, partial) else ()), *([] if owner is None else [owner])]
    labels, closure = closure_of(function)
    return owner, objects, closure, digest_of_data([_full_name(function), origin, labels, labels_of(objects)])


def lookup_digest(lookup: Callable[..., Any]) -> str:
    return _examine(lookup, "")[-1]


def _full_name(function: Any) -> list[Any]:
    function = inspect.unwrap(function) if inspect.isroutine(function) else type(function)
    module = getattr(function, "__module__", None)
    if module == "__main__":  # A script's functions are the same ones when a later process imports the file.
        main = sys.modules["__main__"]
        with suppress(AttributeError):
            module = main.__spec__.name if main.__spec__ else PurePath(str(main.__file__)).stem
    name = getattr(function, "__qualname__", "")
    return [module, name, function.__code__.co_names if name.endswith("<lambda>") else None]


def label_of(function: Callable[..., Any]) -> str:
    return getattr(underlying(function), "__qualname__", "")


def _loosely(subject: Any) -> Any:
    """Canonical data, less what a model varies when it asks again: "42", " 42" and 42 are one subject."""
    if isinstance(subject, list):
        return [_loosely(each) for each in subject]
    if isinstance(subject, dict):
        return {key: _loosely(each) for key, each in subject.items()}
    return None if subject is None else str(subject).strip().casefold()
