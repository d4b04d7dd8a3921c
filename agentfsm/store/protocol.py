"""What a store must do. It keeps rows and isolates transactions; the rules are in `operations`."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, Self

from attrs import frozen

from agentfsm.machine.effects import Effect
from agentfsm.machine.ledger import Reader, Timeline
from agentfsm.machine.position import Position
from agentfsm.machine.questions import Question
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
    pause_asked: bool = False
    """Another process has asked its owner to pause it."""
    superseded: bool = False
    """A newer run of its conversation, in another process, has cancelled it."""
    arguments: str | None = None
    """A digest of its agent's arguments, if its host has given one."""
    spending: Spending = Spending()
    attempt: int = 1
    owner: str | None = None
    """The fencing token of the attempt that holds the lease. `None` once the run has ended."""
    lease_until: float = 0.0
    journalled: int = 0
    """How many records the owner has appended, so that a repeated commit appends none twice."""
    created_at: float = 0.0
    began: int = 0
    """Its conversation's sequence when it first began."""
    learned: tuple[str, ...] = ()
    """The keys of the writes that it had been told of, or given from other runs, by its last checkpoint."""
    updated_at: float = 0.0

    @property
    def reader(self) -> Reader:
        return Reader(self.id, self.began, self.created_at)


@frozen
class Ticket:
    """A supervised run's place in the line for its conversation. The lowest `number` goes first."""

    run_id: str
    conversation: str
    number: int
    lease_until: float


@frozen(kw_only=True)
class RunFilter:
    """Which runs to list. Each field that is given narrows the list."""

    conversation: str | None = None
    subject: str | None = None
    """The run has a write whose subject is this text, or has it as its compact JSON, in any case."""
    began_after: float | None = None
    began_before: float | None = None
    lapsed_by: float | None = None
    """The run has an owner, whose lease had ended by then."""


ANY_RUN = RunFilter()


class Transaction(Protocol):
    """All or nothing. In one that writes, no other transaction changes a run, effect, scope or timeline that it has
    read, even if the read found nothing. The lists of runs, `unresolved`, `old_effects` and `cancels` are only a view.
    """

    @property
    def now(self) -> float:
        """The store's clock."""

    def run(self, run_id: str) -> StoredRun | None: ...

    def runs(
        self, *, prefix: str = "", state: str | None = None, only: RunFilter = ANY_RUN, limit: int
    ) -> list[StoredRun]:
        """The newest first."""

    def unfinished_runs(self, conversation: str) -> list[StoredRun]:
        """The conversation's runs that have not completed."""

    def old_runs(self, before: float, *, after_id: str, limit: int) -> list[StoredRun]:
        """One page, by id, of the runs that have not changed since `before`."""

    def drop_runs(self, run_ids: Sequence[str]) -> None:
        """With their checkpoints, journals and questions."""

    def put_run(self, run: StoredRun) -> None: ...

    def renew(self, owners: Mapping[str, str], until: float) -> set[str]:
        """Extends the lease of each run (by id) that still has this owner, and returns their ids."""

    def checkpoint(self, run_id: str) -> str | None: ...

    def put_checkpoint(self, run_id: str, text: str) -> None: ...

    def journal(self, run_id: str) -> list[Record]:
        """In the order appended. A root's journal has its children's records too."""

    def append(self, run_id: str, records: Sequence[Record]) -> None: ...

    def effect(self, key: str) -> Effect | None: ...

    def effects_in(self, scope: str, *, sent_after: int, cleared_after: int) -> list[Effect]:
        """The scope's effects whose `sequence` is above `sent_after`, and whose `cleared` is `None` or above
        `cleared_after`, by sequence. The number of the others costs no time.
        """

    def effects_of(self, run_id: str) -> list[Effect]:
        """Those whose `run_id` or `holder` is this run."""

    def unresolved(self, *, prefix: str = "") -> list[Effect]:
        """Those in flight or uncertain whose key has this prefix, the oldest first."""

    def put_effect(self, effect: Effect) -> None: ...

    def clear(self, keys: Sequence[str], sequence: int) -> None:
        """Sets `cleared` on those that are confirmed and have none yet."""

    def keep(self, keys: Sequence[str], run_id: str) -> None:
        """Adds the run to `kept_by` on those that are confirmed."""

    def old_effects(self, before: float, *, after_key: str, limit: int) -> list[Effect]:
        """One page, by key, of the effects that have not changed since `before`."""

    def drop_effects(self, keys: Sequence[str]) -> None: ...

    def timeline(self, timeline_id: str) -> Timeline:
        """An empty one if none is stored."""

    def put_timeline(self, timeline: Timeline) -> None: ...

    def positions(self, timeline_id: str) -> dict[str, Position]:
        """By the name of their machine. To change one, first read its conversation's timeline, or else its run."""

    def put_position(self, timeline_id: str, machine: str, position: Position) -> None: ...
    def question(self, question_id: str) -> Question | None:
        """Reading a question, here or below, keeps no writer from it. Reading its run does."""

    def questions_of(self, run_id: str) -> list[Question]:
        """Those that are open or answered, the oldest first."""

    def open_questions(self, conversation: str | None = None) -> list[Question]:
        """All, or one conversation's, the oldest first."""

    def decided_questions(self, question_ids: Sequence[str]) -> list[Question]:
        """Those of them that are no longer open."""

    def put_question(self, question: Question) -> None: ...

    def announce(self) -> None:
        """Has `await_cancels` return in every process, once this transaction has committed."""

    def pauses(self, run_ids: Sequence[str]) -> list[str]:
        """Those of the runs that have `pause_asked`."""

    def tickets(self, conversation: str) -> list[Ticket]:
        """In no order. Reading them keeps other writers from them, even if there are none."""

    def put_ticket(self, ticket: Ticket) -> None: ...

    def drop_ticket(self, run_id: str) -> None: ...

    def cancels(self, run_ids: Iterable[str]) -> dict[str, bool]:
        """The requests to cancel any of these runs, each with whether it leaves the run resumable."""

    def put_cancel(self, run_id: str, *, resumable: bool) -> None:
        """A request that rules out a resume stays so, whatever is asked after it."""

    def drop_cancel(self, run_id: str) -> None: ...

    def drop_leftovers(self, before: float) -> None:
        """Removes unused timelines, and from before then the tickets, and the cancels whose run never started.

        A position goes with its last run, unless it is a conversation's that has not finished.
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

    def enter(self, token: str, timeline_id: str, reader: Reader) -> None:
        """An attempt begins. A store that keeps no runs learns from this which effects it must still keep."""
        return

    def leave(self, token: str, timeline_id: str) -> None:
        """That attempt has ended."""
        return

    def await_cancels(self, timeout: float) -> bool:
        """Blocks until cancels, pauses and answers are worth reading again (true), or for `timeout` seconds (false)."""

    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
