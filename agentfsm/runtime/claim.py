"""A write's claim on its scope: one transaction checks what is there, and stores the intent if the way is free."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from attrs import evolve

from agentfsm.machine.effects import UNRESOLVED, Action, Effect, decide
from agentfsm.runtime.arguments import digest, loosely
from agentfsm.store import operations
from agentfsm.store.protocol import Transaction

if TYPE_CHECKING:
    from agentfsm.runtime.keeper import Keeper
    from agentfsm.runtime.write import Write

_TAKING = (Action.SEND, Action.SEND_SAME_KEY, Action.RECONCILE)


class Claim:
    action: Action | None = None
    met: Effect | None = None
    """The entry that the action is about."""

    def __init__(self, write: Write, keeper: Keeper, subject: Any) -> None:
        root = keeper.root
        self._write, self._keeper, self._subject = write, keeper, subject
        self._scope = digest(root.conversation, None if root.conversation else root.id, write.name, loosely(subject))
        self._new_key = os.urandom(16).hex()

    @property
    def taken(self) -> Effect | None:
        """The entry that it has put in flight, to send or to reconcile."""
        return self.met if self.action in _TAKING else None

    def make(self, tx: Transaction) -> bool:
        """A commit that is repeated finds its own intent."""
        write, keeper = self._write, self._keeper
        effects = keeper.effects_in(tx, self._scope)
        with write.execution.gate:
            if write.closed or self.taken in effects:
                return True
            around = {work.key for work in write.parent.lineage()}
            effects = [effect for effect in effects if effect.idempotency_key not in around]
            for effect in effects:
                if effect.status not in UNRESOLVED:
                    write.execution.set_uncertain(effect, False)
            action, met = decide(keeper.ledger.view(write, effects, keeper.knows_until), effects)
        self.action, self.met = action, self._entry(action, met, tx.now) if action in _TAKING else met
        if (taken := self.taken) is not None:
            tx.put_effect(taken)
        return True

    def _entry(self, action: Action, earlier: Effect | None, now: float) -> Effect:
        write, root = self._write, self._keeper.root
        sender: dict[str, Any] = {"run_id": root.id, "step_id": write.id, "call_id": write.call_id}
        if earlier is not None:
            taken = operations.take(earlier, root.id, now)
            return evolve(taken, **sender) if action is Action.SEND_SAME_KEY else taken
        return Effect(
            idempotency_key=self._new_key,
            tool_name=write.name,
            subject=self._subject,
            conversation=root.conversation,
            scope=self._scope,
            digest=write.digest,
            holder=root.id,
            sent_at=now,
            updated_at=now,
            **sender,
        )
