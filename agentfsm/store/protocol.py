"""What a store must do. It keeps rows and isolates transactions; the rules are in `operations`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, Self

from attrs import frozen

from agentfsm.machine.effects import Effect
from agentfsm.machine.records import Record, Usage


class StoreError(Exception):
    """The store can't be used. The message names the cause, and holds no password or payload."""


class StoreUnavailable(StoreError):
    """A failure that may pass, such as a lock or a lost connection. The transaction may or may not have committed."""


@frozen(kw_only=True)
class Spending:
    """What a run and its children have used. `tokens` and `cost` add up what is known; `usage` may be unknown."""

    turns: int = 0
    steps: int = 0
    tool_calls: int = 0
    seconds: float = 0.0
    tokens: int = 0
    cost: float = 0.0
    usage: Usage = Usage(0, 0, 0.0)


@frozen(kw_only=True)
class StoredRun:
    """A root run. Times are Unix time on the store's clock."""

    id: str
    conversation: str | None = None
    state: str = "ready"
    stop_reason: str | None = None
    phase: str | None = None
    final: bool = False
    """A cancel has ruled out a resume."""
    spending: Spending = Spending()
    attempt: int = 1
    owner: str | None = None
    """The fencing token of the attempt that holds the lease. `None` once the run has ended."""
    lease_until: float = 0.0
    journalled: int = 0
    """How many records the owner has appended, so that a repeated commit appends none twice."""
    created_at: float = 0.0
    knows_until: float = 0.0
    """Its start, or its last checkpoint: the moment that a resumed agent goes back to."""
    updated_at: float = 0.0


class Pruned(NamedTuple):
    runs: int
    effects: int


class Transaction(Protocol):
    """All or nothing. In one that writes, no other transaction changes a run, effect or scope that it has read, even
    if the read found nothing. The lists of `runs`, `unresolved` and `cancels` are only a view.
    """

    @property
    def now(self) -> float:
        """The store's clock."""

    def run(self, run_id: str) -> StoredRun | None: ...

    def runs(self, *, prefix: str = "", state: str | None = None, limit: int) -> list[StoredRun]:
        """The newest first."""

    def put_run(self, run: StoredRun) -> None: ...

    def renew(self, owners: Mapping[str, str], until: float) -> set[str]:
        """Extends the lease of each run (by id) that still has this owner, and returns their ids."""

    def checkpoint(self, run_id: str) -> str | None: ...

    def put_checkpoint(self, run_id: str, text: str) -> None: ...

    def journal(self, run_id: str) -> list[Record]:
        """In the order appended. A root's journal has its children's records too."""

    def append(self, run_id: str, records: Sequence[Record]) -> None: ...

    def effect(self, key: str) -> Effect | None: ...

    def effects_in(self, scope: str, *, owner: str, since: float) -> list[Effect]:
        """The scope's effects, less those with `seen_by == owner` or `seen_at <= since`, whose number costs no time."""

    def effects_of(self, run_id: str) -> list[Effect]:
        """Those whose `run_id` or `holder` is this run."""

    def unresolved(self, *, prefix: str = "") -> list[Effect]:
        """Those in flight or uncertain whose key has this prefix, the oldest first."""

    def put_effect(self, effect: Effect) -> None: ...

    def mark_seen(self, keys: Sequence[str], *, by: str | None = None, at: float | None = None) -> None:
        """The confirmed ones are seen `by` one attempt, or by all that begin after `at`. The first such time stays."""

    def cancels(self, run_ids: Iterable[str]) -> dict[str, bool]:
        """The requests to cancel any of these runs, each with whether it leaves the run resumable."""

    def put_cancel(self, run_id: str, *, resumable: bool) -> None:
        """A request that rules out a resume stays so, whatever is asked after it."""

    def drop_cancel(self, run_id: str) -> None: ...

    def prune(self, before: float, *, limit: int) -> Pruned:
        """Removes what has not changed since `before` and can't matter any more: up to `limit` effects, and runs.

        It keeps effects that are unresolved, effects that are unseen or not applied and have not lapsed, the runs of
        both, and every run that has an owner. A run that stays keeps the writes that its resume would replay.
        """


class Store(Protocol):
    """Safe to use from any thread. Every failure is a `StoreError`."""

    @property
    def lanes(self) -> int:
        """How many transactions are worth running at once. 0: they never block, and no other process takes part."""

    @property
    def keeps_runs(self) -> bool:
        """Whether a run that has ended can be read again."""

    def transaction(self, *, write: bool = True, durable: bool = False) -> AbstractContextManager[Transaction]:
        """Every commit outlives the process; a `durable` one outlives a power cut. Locks are waited for briefly."""

    def await_cancels(self, timeout: float) -> bool:
        """Blocks until `cancels` is worth reading again (true), or for at most `timeout` seconds (false)."""

    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
