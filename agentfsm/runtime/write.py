"""A write: approved, entered in the ledger, sent, and reconciled if no answer comes.

A detached task takes it through those stages, so that they go on when its caller leaves. Methods are called inside
the gate, unless they are async or take a transaction.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from attrs import evolve

from agentfsm.machine.effects import Action, Applied, Effect, NotApplied
from agentfsm.machine.step import EffectStatus, StepKind
from agentfsm.runtime.arguments import canonical, digest, payload
from agentfsm.runtime.claim import Claim
from agentfsm.runtime.errors import AlreadyApplied, NotApproved
from agentfsm.runtime.gate import Signal
from agentfsm.runtime.hosts import Host
from agentfsm.runtime.pump import is_stream
from agentfsm.runtime.reconciliation import COMPENSATED, Reconciliation
from agentfsm.runtime.replay import answer_from, replayable_form, stored_form
from agentfsm.runtime.spec import Spec
from agentfsm.runtime.step import Step
from agentfsm.runtime.work import Work

_POLL = 0.02
"""Seconds between looks at a write that another run has in flight."""


class Write(Step):
    absorbs = (StepKind.READ,)
    held: Effect | None = None
    """The entry that it has in flight: its own, or an earlier one that it reconciles."""
    reconciling = False
    approval = False
    _sent: Effect | None = None
    _text: str | None = None
    _reconciliation: Reconciliation | None = None
    _awaited: Signal | None = None
    _driver: Any = None

    def __init__(self, spec: Spec, parent: Work, args: tuple[Any, ...], kwargs: dict[str, Any], host: Host) -> None:
        parameters, root = spec.parameters, parent.execution.root
        bound = parameters.bind(args, kwargs)
        self.arguments = parameters.chosen(bound)
        self.digest = digest(spec.identity, self.arguments)
        self.targets = parameters.targets(bound) if spec.subject is None else None  # A subject names its target.
        self.payload = payload(self.arguments) if spec.key_lifetime else None
        subject = None if spec.subject is None else canonical(parameters.ask(spec.subject, bound))
        self.approval = bool(parameters.ask(spec.approve, bound) if callable(spec.approve) else spec.approve)
        super().__init__(spec, parent, args, kwargs, host)
        self.call_id = None if self.tool_call is None else self.tool_call.id
        for work in parent.lineage():
            work.began_write = True
        with root.gate:
            self._keeper = root.keep()
        self._claim = Claim(self, self._keeper, subject)

    def same_turn(self, other: Write) -> bool:
        return self.execution is other.execution and self.round == other.round

    def repeats(self, earlier: Write) -> bool:
        """Whether a framework is running the very same call of the model again."""
        return self.call_id is not None and self.call_id == earlier.call_id and self.same_turn(earlier)

    @property
    def needs_a_loop(self) -> bool:
        return self.reconciling and not self.caller_host.blocks_a_loop

    def outer_deadline(self) -> float:
        return self.execution.machine.deadline

    # The stages

    def dispatch(self) -> None:
        self.caller_host.spawn(partial(self._drive, self.caller_host))

    async def _drive(self, host: Host) -> None:
        gate, self._driver = self.execution.gate, host.current_task()
        try:
            if self.approval:
                await self._seek_approval(host)
            while not self.closed and self.held is None:
                await self._check_scope(host)
            with gate:
                concluded = self._awaited = Signal()
                if self.closed:
                    return
                super().dispatch()
            await host.wait_for_task(concluded)
            await self._reconcile(host)
            if not self.closed and not self.execution.ending:  # Otherwise the last commit has the result.
                await self._wait(host, self._keeper.flush)
        except BaseException as error:  # Its event loop is shutting down, or an observer's `wrap` has failed.
            with gate:
                if isinstance(error, Exception):
                    self.execution.fail(error)
        finally:
            with gate:
                self._driver = None
                self.give_up()

    async def _wait(self, host: Host, begin: Callable[[Callable[[], None]], object]) -> None:
        """Until what `begin` starts calls back, or the step is closed."""
        with self.execution.gate:
            if self.closed:
                return
            over = self._awaited = Signal()
            begin(over.set)
        if not over.done:
            await host.wait(over)

    async def _seek_approval(self, host: Host) -> None:
        await self._wait(host, lambda done: self.ask(self.arguments).then(done))
        with self.execution.gate:
            if self.answer is None:
                self.skip()
            elif not self.answer[0]:
                self.skip(NotApproved(f"{self.name} was not approved, so it was not sent."))
            elif digest(self.spec.identity, self.arguments) != self.digest:
                self.skip(NotApproved(f"{self.name} was not sent: its arguments changed after approval was asked."))

    async def _check_scope(self, host: Host) -> None:
        claim, submit = self._claim, self._keeper.submit
        await self._wait(host, lambda done: submit(claim.make, partial(self._claimed, done), durable=True))
        action, met = claim.action, claim.met
        if self.closed or met is None:
            return
        if action is Action.WAIT:
            await self._wait(host, partial(self._when_worth_a_look, met))
        elif action is Action.RECONCILE:
            await self._reconcile(host)
        elif action in (Action.REPLAY, Action.ALREADY_APPLIED):
            answer_from(met, self, self._keeper.ledger, identical=action is Action.REPLAY)

    def _when_worth_a_look(self, effect: Effect, done: Callable[[], None]) -> None:
        holder = self._keeper.ledger.holders.get(effect.idempotency_key)
        if self.caller_host.blocks_a_loop and (holder is None or not holder.caller_host.blocks_a_loop):
            self.skip(self.would_block())
        elif holder is not None and holder.held is not None:
            self.execution.gate.next_change().then(done)
        else:
            self.execution.call_at(self.execution.clock.now() + _POLL, done)

    def _claimed(self, done: Callable[[], None], committed: bool | None, error: Exception | None) -> None:
        """If the commit has failed it may still have landed, so what it would have taken is given back."""
        if (taken := self._claim.taken) is not None:
            earlier = self._claim.action is Action.RECONCILE
            self.held = taken
            self._keeper.ledger.holders[taken.idempotency_key] = self
            if not earlier:
                self.key = taken.idempotency_key
                if self.targets is not None:
                    self._keeper.ledger.targets[self.key] = self.targets
            if self.closed or not committed:
                self._give_back()
            elif earlier:
                self._doubt()
        if error is not None:
            self.execution.root.fail(error)
        if not committed:
            self.skip()
        done()

    async def _reconcile(self, host: Host) -> None:
        with self.execution.gate:
            if not self.reconciling or self.held is None:
                return
            reconciliation = self._reconciliation = Reconciliation(self, self.held, self._keeper.store_time)
        verdict = await reconciliation.verdict(host)
        text = stored_form(verdict.result) if isinstance(verdict, Applied) else None
        with self.execution.gate:
            if self.reconciling:
                self._resolve(verdict, text)

    # What came of it

    def exit(self, value: Any, error: BaseException | None) -> None:
        self._text = replayable_form(value, self.spec) if error is None and self.pump is None else None
        super().exit(value, error)

    def outlives_call(self, value: Any) -> bool:
        self.spec.streams, self.spec.proven = is_stream(value, StepKind.WRITE), True
        return self.spec.streams

    def _declined(self) -> bool:
        """Whether the function has said that it applied nothing. A nested write's word is not its own."""
        types: Any = (NotApplied, *self.spec.not_applied, *(self.tool_call.not_applied if self.tool_call else ()))
        return isinstance(self.error, types) and self.error is not self.passed_on and not self.wrote

    def conclude(self) -> None:
        self._sent = self.held
        if self.error is None and not self.abandoned and self.fire("succeed"):
            self._settle(EffectStatus.CONFIRMED, self._text, self.result)
        elif self._declined() and self.fire("decline"):
            self.raises = self.error
            self._settle(EffectStatus.NOT_APPLIED)
        else:
            failed = not self.interrupted and isinstance(self.error, Exception) and self.fire("fail")
            _ = failed or self.fire(self.interrupted or "cancel")
            self._doubt()
        if self._awaited is not None:
            self._awaited.set()

    def conclude_late(self) -> None:
        if self._reconciliation is not None and self._reconciliation.undoing:  # The undoing may yet void it.
            return
        resent = self._reconciliation is not None and self._reconciliation.resent
        if self.machine.state != "effect_uncertain" or not (self.error is None or (self._declined() and not resent)):
            return
        self.held = self.held or self._sent
        self._resolve(Applied(self.result) if self.error is None else NotApplied(), self._text)
        self._keeper.flush()
        if self._reconciliation is not None:
            self._reconciliation.stop()

    def _doubt(self) -> None:
        self.reconciling = True
        self.execution.fire("uncertain_effect")

    def _resolve(self, verdict: object, text: str | None = None) -> None:
        """For the entry that it holds. Only if that is its own does the step itself move."""
        own = self.machine.state == "effect_uncertain"
        if isinstance(verdict, Applied):
            if own:
                self.result = verdict.result
                self.fire("confirm")
                if self.pump is not None and self.held is not None:  # The rest of the stream is lost.
                    self.raises = AlreadyApplied(evolve(self.held, result=text), verdict.result)
            return self._settle(EffectStatus.CONFIRMED, text, verdict.result)
        if verdict is None:
            return self._settle(EffectStatus.UNCERTAIN)
        undone = verdict is COMPENSATED
        if own:
            self.fire("compensate" if undone else "rule_out")
            how = "has been undone" if undone else "was not applied"
            self.raises = NotApplied(f"{self.name} gave no answer, and {how}. It is safe to call it again.")
        return self._settle(EffectStatus.COMPENSATED if undone else EffectStatus.NOT_APPLIED)

    def _settle(self, status: EffectStatus, text: str | None = None, result: Any = None) -> None:
        execution, ledger = self.execution, self._keeper.ledger
        effect = self._release(status, text)
        if status is EffectStatus.CONFIRMED and self.pump is None:
            ledger.results[effect.idempotency_key] = result
        unknown = status is EffectStatus.UNCERTAIN
        execution.set_uncertain(effect, unknown)
        if unknown and self.spec.hint:
            for each in execution.line:
                each.hints = (*(hint for hint in each.hints if hint != self.spec.hint), self.spec.hint)
        if self.reconciling:
            self.reconciling = False
            execution.end_lookup(known=not unknown)
            if execution.machine.stop_reason is not None:
                self.skip()
        execution.gate.changed()

    def _release(self, status: EffectStatus, text: str | None = None) -> Effect:
        assert self.held is not None
        effect = evolve(self.held, status=status, result=text, holder=None, updated_at=self._keeper.store_time())
        self.held = self._claim.action = None
        self._keeper.record(effect)
        # A confirmed write stays a sibling of its turn's other calls while its result is on the way to its caller.
        if status is not EffectStatus.CONFIRMED or self.left or effect.idempotency_key != self.key:
            self._keeper.ledger.holders.pop(effect.idempotency_key, None)
        return effect

    def _give_back(self) -> None:
        """Releases an entry that it has taken but not used."""
        self._release(EffectStatus.UNCERTAIN if self._claim.action is Action.RECONCILE else EffectStatus.NOT_APPLIED)

    def delivered(self) -> None:
        super().delivered()
        ledger = self._keeper.ledger
        if self.key is not None and isinstance(self.raises, AlreadyApplied):
            ledger.told(self.key, self)
        elif self.key is not None and self.machine.state == "succeeded":
            ledger.received(self.key, self)
        ledger.let_go(self)

    # Stopping

    def take_answer(self, value: Any) -> bool:
        if not self.machine.started and not isinstance(value, bool):
            raise TypeError(f"Answer the approval of {self.name} with True or False, not {value!r}.")
        return super().take_answer(value)

    def skip(self, error: BaseException | None = None) -> None:
        if not self.reconciling:
            super().skip(error)

    def halt(self) -> None:
        self.drain()
        if self.pump is not None and self.pump.is_parked:  # Nobody may ask it now, so time would not help it.
            self.cut_off(self.execution.grace / 2)
        if self.machine.started and self.held is None and self._awaited is not None:
            self._awaited.set()

    def carry_on_alone(self) -> None:
        if self.pump is not None or (self.running and self.host is None):  # These can't go on without a caller.
            super().carry_on_alone()
        elif self.held is None:
            self._keeper.ledger.let_go(self)

    def time_to_unwind(self, most: float = 0.5) -> float:
        return super().time_to_unwind(most)

    def cut_off(self, patience: float) -> None:
        if self.running:
            self.interrupt(patience=patience)

    def stop_reconciling(self) -> None:
        if self._reconciliation is not None:
            self._reconciliation.stop()

    def give_up(self) -> None:
        if self.running:
            self.abandon()
        if self.reconciling:
            if self._reconciliation is not None:
                self._reconciliation.stop(patience=0)
            self._resolve(None)
        self.skip()
        self.close()

    def close(self) -> None:
        if self.closed:
            return
        if self.held is not None:
            self._give_back()
        self._keeper.ledger.calls.pop(self, None)
        super().close()
        if self._awaited is not None:
            self._awaited.set()
