"""A call's claim on its scope: one transaction checks the earlier writes, and stores the intent if the way is free.

`make` runs on one of the store's threads, and takes the run's lock only to decide. It may be run again after a commit
that gave no answer, so it changes nothing that outlasts it but the view's knowledge of what is already stored.
"""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from attrs import evolve

from agentfsm.machine.effects import UNRESOLVED, Effect, EffectTrigger, move
from agentfsm.machine.ledger import Action, Timeline, decide
from agentfsm.machine.position import Position
from agentfsm.machine.step import EffectStatus
from agentfsm.runtime.base.errors import ToolNotAllowed
from agentfsm.runtime.steps.step import Step
from agentfsm.runtime.writes.ledger import Ledger
from agentfsm.runtime.writes.scope import Asker, Lost, ScopeView
from agentfsm.store import operations
from agentfsm.store.protocol import Transaction


class Decision(NamedTuple):
    action: Action
    timeline: Timeline
    met: Effect | None = None
    """The earlier write that is the reason."""
    lost: Lost | None = None
    taken: Effect | None = None
    """The entry that the transaction has put in flight, to be sent or to be reconciled."""
    refusal: ToolNotAllowed | None = None
    """The stored phase doesn't allow the call to be sent."""


class Claim:
    view: ScopeView
    """It is set by the first `make`, as a run's place on its timeline is known only once it is stored."""
    decision: Decision | None = None
    _intended: str | None = None
    """The key that it has told the run's phases of."""

    def __init__(self, step: Step, ledger: Ledger, asker: Asker, scope: str, facts: dict[str, Any]) -> None:
        """`facts` are the fields of the intent that describe the call."""
        self._step, self._ledger, self._session = step, ledger, ledger.session
        self.asker, self._scope, self._facts = asker, scope, facts
        self.new_key = os.urandom(16).hex()

    @property
    def subject(self) -> Any:
        return self._facts["subject"]

    def check(self, *, ready: bool, details: Any) -> Callable[[Transaction], bool]:
        """The action for the next commit. Unless the call is `ready` to be sent, it only looks."""
        self.decision = None
        return lambda tx: self._make(tx, ready, details)

    def announce(self, tx: Transaction) -> bool:
        """For a write that has no entry: it may undo an earlier write, which is then no longer fresh."""
        timeline = tx.timeline(self._session.timeline_id)
        self.decision = Decision(Action.SEND, timeline, refusal=self._refusal(self._positions(tx)))
        if self.decision.refusal is None:
            tx.put_timeline(timeline.after_send(self._step.name, self._facts["subject"]))
            self._ledger.questions.spend_approval(tx, self._step)
        return True

    def _make(self, tx: Transaction, ready: bool, details: Any) -> bool:
        step, timeline = self._step, tx.timeline(self._session.timeline_id)
        if self.decision and (taken := self.decision.taken) and tx.effect(taken.idempotency_key) == taken:
            return True  # The commit that gave no answer has landed.
        effects = self._read(tx)
        with step.attempt.lock:
            self.decision = None
            self._withdraw()
            self._absorb(effects, tx.now)
            if step.closed:
                return True
            action, earlier = decide(self.view.earlier_writes(self.asker, timeline, tx.now))
            met = earlier and earlier.effect
            lost = self.view.find(earlier.effect) if earlier is not None and earlier.lost else None
            reusable = self.view.reusable_key(self.asker)
        decision = Decision(action, timeline, met, lost)
        if met is not None:
            if action is Action.RECONCILE:
                decision = self._take(tx, decision, met)
            elif action is Action.REPLAY:
                decision = self._replay(tx, decision, met)
        elif step.attempt.all_phases:
            decision = self._send_in_phase(tx, decision, reusable, details, ready)
        elif ready:
            decision = self._send(tx, decision, reusable, details)
        if decision.taken is not None:
            tx.put_effect(decision.taken)
        self.decision = decision
        return True

    def _read(self, tx: Transaction) -> list[Effect]:
        attempt = self._step.attempt
        with attempt.lock:
            self.view = self._ledger.view_of(self._scope, once=bool(self._step.spec.once))
            bounds, keys = self.view.unread()
            keys += [effect.idempotency_key for effect in attempt.root.uncertain if effect.scope == self._scope]
        effects = tx.effects_in(self._scope, **bounds)
        for key in keys:
            if (effect := tx.effect(key)) is not None:
                effects.append(effect)
            else:
                with attempt.lock:
                    self.view.forget(key)
        return [self._current(tx, effect) for effect in effects]

    def _current(self, tx: Transaction, effect: Effect) -> Effect:
        """Another run's write is uncertain if that run has gone silent."""
        is_anothers = self._session.is_shared and effect.holder != self._session.run_id
        return operations.current(tx, effect) if is_anothers else effect

    def _absorb(self, effects: list[Effect], now: float) -> None:
        self.view.absorb(effects, now)
        for effect in effects:
            if effect.status not in UNRESOLVED:
                self._step.attempt.set_uncertain(effect, False)

    def _changed(self, tx: Transaction, decision: Decision, stored: Effect) -> Decision:
        """The entry is not as the view knew it, so the call checks again."""
        with self._step.attempt.lock:
            self._absorb([stored], tx.now)
        return Decision(Action.WAIT, decision.timeline, stored)

    def _send(self, tx: Transaction, decision: Decision, reusable: str | None, details: Any) -> Decision:
        step, session = self._step, self._session
        timeline = decision.timeline.after_send(step.name, self._facts["subject"])
        sender = {"run_id": session.run_id, "holder": session.run_id, "conversation": session.conversation}
        fields = {**self._facts, **sender, "step_id": step.id, "details": details, "sequence": timeline.sequence}
        intent: Effect | None
        if reusable is None or (stored := tx.effect(reusable)) is None:
            intent = Effect(
                idempotency_key=self.new_key, scope=self._scope, sent_at=tx.now, updated_at=tx.now, **fields
            )
        else:
            fields.update(version=stored.version + 1, key_reused=True, error=None)
            if (intent := move(stored, EffectTrigger.REUSE_KEY, tx.now, **fields)) is None:
                return self._changed(tx, decision, stored)
        tx.put_timeline(timeline)
        self._ledger.questions.spend_approval(tx, step)
        return Decision(Action.SEND, timeline, taken=intent)

    def _send_in_phase(
        self, tx: Transaction, decision: Decision, reusable: str | None, details: Any, ready: bool
    ) -> Decision:
        """The ledger has no objection. An open write may still hold the call, and the stored phase may refuse it."""
        attempt, positions = self._step.attempt, self._positions(tx)
        for write in (write for position in positions for write in position.open_writes):
            if write.key not in self.asker.around:
                stored = tx.effect(write.key)
                met = stored and self._current(tx, stored)
                if met is not None and met.status is EffectStatus.UNCERTAIN:
                    return self._take(tx, Decision(Action.RECONCILE, decision.timeline, met), met)
                return Decision(Action.WAIT, decision.timeline, met)
        if (refusal := self._refusal(positions)) or not ready:
            return decision._replace(refusal=refusal)
        decision = self._send(tx, decision, reusable, details)
        if decision.taken is not None:
            with attempt.lock:
                self._intended = decision.taken.idempotency_key
                for phases, position in zip(attempt.all_phases, positions, strict=True):
                    phases.write_intended(self._intended, self._step.name, position.phase)
        return decision

    def _positions(self, tx: Transaction) -> list[Position]:
        return [phases.position.read(tx) for phases in self._step.attempt.all_phases]

    def _refusal(self, positions: list[Position]) -> ToolNotAllowed | None:
        for phases, position in zip(self._step.attempt.all_phases, positions, strict=True):
            if not phases.definition.allows(position.phase, self._step.name, write=True):
                return phases.refusal(self._step.name, position.phase)
        return None

    def _withdraw(self) -> None:
        """The commit of its intent has failed, and is being tried again."""
        if self._intended is not None:
            for phases in self._step.attempt.all_phases:
                phases.write_withdrawn(self._intended)
            self._intended = None

    def _take(self, tx: Transaction, decision: Decision, met: Effect) -> Decision:
        stored = tx.effect(met.idempotency_key) or met
        taken = move(stored, EffectTrigger.TAKE, tx.now, holder=self._session.run_id, version=stored.version + 1)
        if taken is None:
            return self._changed(tx, decision, stored)
        # A resend may land only now, and so undo the writes that were sent since the first try.
        if self._step.spec.idempotent and self.asker.identity.is_same(taken) and decision.timeline.sent_after(taken):
            tx.put_timeline(decision.timeline.after_send(taken.tool_name, taken.subject))
        return decision._replace(taken=taken)

    def _replay(self, tx: Transaction, decision: Decision, met: Effect) -> Decision:
        """Notes who is given the result: that run's resume will ask for it again, and that call's history holds it."""
        stored, run_id = tx.effect(met.idempotency_key), self._session.run_id
        if stored is not None and stored.status is EffectStatus.COMPENSATED:
            return self._changed(tx, decision, stored)
        call = {name: self._facts[name] for name in ("call_id", "call_mark")}
        if stored is not None and stored.status is EffectStatus.CONFIRMED:
            given_to = stored.given_to if run_id in (stored.run_id, *stored.given_to) else (*stored.given_to, run_id)
            tx.put_effect(evolve(stored, given_to=given_to, **call))
        return decision._replace(met=evolve(met, **call))
