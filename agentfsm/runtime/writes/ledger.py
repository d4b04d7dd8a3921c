"""What a root attempt knows of its writes, which the store can't: which results have reached its agent.

A result travels to the root agent as a `Receipt`, through each step and child run around its caller. Only the receipts
that arrive there are kept by a checkpoint, and cleared by the run's completion. All others stay lost in the store.

Methods are called under the run's lock.
"""

from collections.abc import Hashable, Iterable
from contextvars import Context
from typing import Any, Protocol

from attrs import define, evolve

from agentfsm.machine.effects import Effect
from agentfsm.runtime.base.core import AttemptCore
from agentfsm.runtime.base.task import DetachedTask
from agentfsm.runtime.persistence.session import StoreSession
from agentfsm.runtime.steps.questions import Questions
from agentfsm.runtime.steps.step import Step
from agentfsm.runtime.steps.tool_call import ServedCall
from agentfsm.runtime.writes.scope import Loss, Lost, ScopeView


@define(eq=False)
class Receipt:
    _ledger: Ledger
    _view: ScopeView
    _lost: Lost
    """What the write will be if its result is lost after all."""
    is_lost: bool = False

    @property
    def key(self) -> str:
        return self._lost.effect.idempotency_key

    @property
    def sender(self) -> str:
        return self._lost.effect.run_id

    def lose(self, *, by_a_framework: bool = False) -> None:
        if not (self.is_lost and by_a_framework):
            self.is_lost = True
            self._view.lose(evolve(self._lost, how=Loss.BY_A_FRAMEWORK if by_a_framework else Loss.ALTOGETHER))

    def arrive(self) -> None:
        self._ledger.arrived(self)


@define(eq=False)
class Notice:
    """What one `AlreadyApplied` has told."""

    view: ScopeView
    told: list[Lost]
    met: Lost | None
    """The one of them that was made with the call's own arguments."""
    met_itself: bool
    """That one was the same call, and not one on another object."""


class Call(Protocol):
    """A call of a write, as the ledger knows it."""

    closed: bool
    left: bool
    tool_call: ServedCall | None

    @property
    def context(self) -> Context | None: ...

    def lineage(self) -> Iterable[DetachedTask]: ...

    def suspect_caller(self) -> None: ...


class Ledger:
    def __init__(self, root: AttemptCore, session: StoreSession, questions: Questions) -> None:
        self._root = root
        self.session = session
        self.questions = questions
        self._views: dict[str, ScopeView] = {}
        self._arrived: list[Receipt] = []
        self._checkpointed = 0
        self._told_since_checkpoint: list[str] = []
        self._unacknowledged: dict[Notice, tuple[int, AttemptCore]] = {}
        """With the number of the last step that had been called when it was given, and the run that it was given to."""
        self._calls: dict[Hashable, list[Any]] = {}
        """The calls that a later one could be the twin of, by what the two would share."""
        self._on_other_threads: dict[Call, None] = {}
        self._holders: dict[str, Step] = {}
        """By key, the call that has each entry in flight."""

    def view_of(self, scope: str, *, once: bool) -> ScopeView:
        if scope not in self._views:
            self._views[scope] = ScopeView(self.session.reader, self.session.timeline_id, once=once)
        return self._views[scope]

    def holder_of(self, effect: Effect) -> Step | None:
        return self._holders.get(effect.idempotency_key)

    def set_holder(self, effect: Effect, call: Step) -> None:
        self._holders[effect.idempotency_key] = call

    def drop_holder(self, effect: Effect, call: Step) -> None:
        if self.holder_of(effect) is call:
            del self._holders[effect.idempotency_key]

    # Twins

    def first_of(self, call: Call, likeness: Hashable) -> Any:
        """The earlier call that this one is a twin of. If there is none, this one is noted as a first."""
        calls = self._calls.setdefault(likeness, [])
        first = next((earlier for earlier in calls if _is_twin(call, earlier)), None)
        if first is None:
            calls.append(call)
        return first

    def has_no_twins(self, call: Call, likeness: Hashable) -> None:
        calls = self._calls.get(likeness, [])
        if call in calls:
            calls.remove(call)
            if not calls:
                del self._calls[likeness]

    # Callers that may give up unseen

    def watch_caller(self, call: Call, *, is_open: bool) -> None:
        """For a sync write that its caller runs on another thread, with no integration."""
        if is_open:
            self._on_other_threads[call] = None
        else:
            self._on_other_threads.pop(call, None)

    def model_began(self, model: Step) -> None:
        if self._on_other_threads and not any(task.absorbs for task in model.lineage()):
            for call in self._on_other_threads:
                call.suspect_caller()
            self._on_other_threads.clear()

    # What the agent has been told

    def told(self, notice: Notice, run: AttemptCore) -> None:
        keys = [lost.effect.idempotency_key for lost in notice.told]
        notice.view.known.update(keys)
        self._told_since_checkpoint += keys
        self._unacknowledged[notice] = self._root.steps_called, run

    def model_returned(self, model: Step) -> None:
        for notice, (last_step, run) in list(self._unacknowledged.items()):
            if model.number > last_step and model.attempt in run.self_and_ancestors:
                self.acknowledge(notice)

    def hear_acknowledged(self, notice: Notice) -> None:
        """Called outside the lock, by the agent's own code."""
        with self._root.lock:
            self.acknowledge(notice)

    def acknowledge(self, notice: Notice) -> None:
        if self._unacknowledged.pop(notice, None) is not None:
            notice.view.acknowledge(notice.told)
            if notice.met is not None and not notice.met_itself:
                notice.view.keep_for_the_same_call(notice.met.effect)
            elif notice.met is not None:
                notice.view.remove(notice.met.effect)
                self.arrived(Receipt(self, notice.view, notice.met))

    # What the store is told

    def arrived(self, receipt: Receipt) -> None:
        self._arrived.append(receipt)

    def take_for_checkpoint(self, caller: DetachedTask | None) -> tuple[list[str], list[str]]:
        """Since the last checkpoint: the keys of the results that the code which makes this one has got, and of the
        writes that it has been told of or given from other runs.
        """
        on_the_way = [each for task in caller.lineage() for each in task.receipts or ()] if caller else []
        receipts, self._checkpointed = [*self._arrived[self._checkpointed :], *on_the_way], len(self._arrived)
        kept = [each for each in receipts if isinstance(each, Receipt) and not each.is_lost]
        told, self._told_since_checkpoint = self._told_since_checkpoint, []
        return [each.key for each in kept], told + [each.key for each in kept if each.sender != self.session.run_id]

    def known(self) -> list[str]:
        """The keys of the writes that the agent has been given or told of."""
        told = [key for view in self._views.values() for key in view.known]
        return [*told, *(receipt.key for receipt in self._arrived if not receipt.is_lost)]

    def not_asked_again(self) -> tuple[Effect, ...]:
        def was_asked(effect: Effect) -> bool:
            return effect.scope in self._views and effect.idempotency_key in self._views[effect.scope].asked_again

        return tuple(effect for effect in self.session.lost_since_checkpoint if not was_asked(effect))


def _is_twin(call: Call, first: Call) -> bool:
    if first.left or first in call.lineage():  # type: ignore[operator]
        return False
    if call.tool_call is not None and call.tool_call is not first.tool_call:
        return call.tool_call.reply is not None  # Only calls of one reply are compared.
    return not first.closed and _are_equal(call.context, first.context)


def _are_equal(one: Context | None, other: Context | None) -> bool:
    """Whether the user's context variables have equal values in both. When in doubt, they have not."""
    if one is None or other is None:
        return False
    mine, theirs = (
        {var: value for var, value in each.items() if not var.name.startswith("agentfsm.")} for each in (one, other)
    )
    try:
        return mine == theirs
    except Exception:
        return False
