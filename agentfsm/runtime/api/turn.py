"""A supervised run's wait for its turn in its conversation. It holds no lock.

The wait only keeps the order. What keeps two runs from overlapping is `turns.take`, in the run's first commit.
"""

from collections.abc import Container
from contextlib import suppress
from functools import partial

from agentfsm.concurrency.backends import Backend
from agentfsm.concurrency.clock import SYSTEM_CLOCK
from agentfsm.concurrency.lock import Signal
from agentfsm.concurrency.threads import in_thread
from agentfsm.machine.records import Record
from agentfsm.runtime.api.observers import Observer
from agentfsm.runtime.api.run import Run
from agentfsm.runtime.persistence.session import CANCELLED_BY_ID, SUPERSEDED
from agentfsm.store import operations, turns
from agentfsm.store.protocol import StoreError, Transaction
from agentfsm.store.turns import Policy, Standing

_ASK_EVERY = 0.05
_RENEW_EVERY = operations.LEASE / 5
"""How often a run asks the store while another run of its own process is ahead of it."""


class Turn(Observer):
    def __init__(self, run: Run) -> None:
        self._run, self._attempt, self._store = run, run._attempt, run._attempt.store
        self._shared_line = run.conversation if self._store.keeps_runs else None
        self._is_first = False
        """No run of this process is ahead of it."""
        self._standing = Standing.NEXT
        """Its place in the shared line, when it last asked."""
        self._news = Signal()

    def join(self, policy: Policy, own: Container[str]) -> None:
        """Raises, and changes nothing, if the store has the run's id already or the policy rejects the run."""
        if not self._store.keeps_runs:
            return
        run_id, session = self._run.id, self._attempt.ledger().session
        with self._store.transaction(write=self._shared_line is not None) as tx:
            if self._shared_line is not None:
                turns.join(tx, run_id, self._shared_line, policy, is_new=not session.resuming, own=own)
                session.add_to_opening(partial(self._take, self._shared_line))
                self._standing = turns.standing(tx, run_id, self._shared_line)
            elif not session.resuming and tx.run(run_id) is not None:
                raise operations.already_exists(run_id)

    def _take(self, conversation: str, tx: Transaction) -> None:
        turns.take(tx, self._run.id, conversation, stopped=self._is_stopped)

    @property
    def _is_stopped(self) -> bool:
        return self._attempt.machine.stop_reason is not None

    def come_first(self) -> None:
        self._is_first = True
        self._news.set()

    def recorded(self, record: Record, step: object) -> None:
        if record.stop_reason is not None:
            self._news.set()

    async def wait(self, backend: Backend) -> None:
        """Until the run may start. One that has been stopped takes no step, so it need not wait."""
        if self._is_over():
            return
        self._run.observe(self)
        while True:
            self._news = news = Signal()
            if self._shared_line is not None and not self._is_stopped:
                answered = Signal()
                in_thread(partial(self._ask, self._shared_line, answered))
                await backend.wait(answered)
                pause = _ASK_EVERY if self._is_first else _RENEW_EVERY
                SYSTEM_CLOCK.call_at(SYSTEM_CLOCK.now() + pause, news.set)
            if self._is_over():
                return
            await backend.wait(news)

    def _is_over(self) -> bool:
        return self._is_stopped or (self._is_first and self._standing is Standing.NEXT)

    def _ask(self, conversation: str, answered: Signal) -> None:
        """If the store fails, the run goes on to its first commit, which tries again and reports the error."""
        run, standing = self._run, Standing.NEXT
        with suppress(StoreError):
            with self._store.transaction() as tx:
                standing, cancel = turns.standing(tx, run.id, conversation), tx.cancels([run.id]).get(run.id)
            if standing is Standing.SUPERSEDED:
                run.cancel(SUPERSEDED)
            elif cancel is not None:
                run.cancel(CANCELLED_BY_ID, resumable=cancel)
        self._standing = standing
        answered.set()
