"""How supervised runs take turns in a conversation, whichever process has them. Each function is part of a transaction.

A run that waits has a `Ticket`. A run whose turn has come gives its ticket up in the commit that makes it an owner, so
it has the turn for exactly as long as it has its lease.

Invariant: a supervised run gets an owner only while no other run of its conversation has one, unless it has been
stopped already, and so will take no step.

Who wins a race: whoever first reads the conversation's tickets, which keeps other writers from them. They are always
read before any run is.
"""

from collections.abc import Container
from enum import Enum, auto
from typing import Literal

from attrs import evolve, frozen

from agentfsm.machine.run import ENDS
from agentfsm.store import operations
from agentfsm.store.operations import LEASE
from agentfsm.store.protocol import StoredRun, Ticket, Transaction

Conflict = Literal["supersede", "queue", "reject"]

HALTED = (*ENDS, "stopping", "closing")
"""A run in one of these states ends within its grace."""
_RENEW_BELOW = LEASE * 0.8


class Standing(Enum):
    BEHIND = auto()
    NEXT = auto()
    SUPERSEDED = auto()


class ConversationBusy(Exception):
    """The conversation has a run, and `on_conflict` was `reject`."""


class NotItsTurn(Exception):
    """Another run of the conversation has an owner, so this one must try again."""


@frozen
class Rival:
    """A run of the same conversation that has not ended."""

    id: str
    awaits_answer: bool = False
    stopping: bool = False


@frozen
class Policy:
    on_conflict: Conflict
    supersede_waiting: bool

    def replaced(self, rivals: list[Rival]) -> list[str]:
        """The ids of those that a new run cancels. It waits for all of them, unless this raises."""
        supersede = self.on_conflict == "supersede"
        replaced = [rival.id for rival in rivals if (self.supersede_waiting if rival.awaits_answer else supersede)]
        if self.on_conflict == "reject" and any(not rival.stopping and rival.id not in replaced for rival in rivals):
            raise ConversationBusy("This conversation has a run already. Wait for it, or cancel it.")
        return replaced


def join(tx: Transaction, run_id: str, conversation: str, policy: Policy, *, is_new: bool, own: Container[str]) -> None:
    """Puts a run at the end of the line, or raises. Its supervisor applies the policy to its `own` runs by itself."""
    tickets = tx.tickets(conversation)
    queued = [ticket.run_id for ticket in tickets if ticket.lease_until > tx.now]
    if run_id in queued or (is_new and tx.run(run_id) is not None):
        raise operations.already_exists(run_id)
    states = dict.fromkeys(queued, "ready") | {run.id: run.state for run in _owned(tx, conversation, but=run_id)}
    asking, cancelled = {question.run_id for question in tx.open_questions(conversation)}, tx.cancels(states)
    rivals = [Rival(id, id in asking, id in cancelled or states[id] in HALTED) for id in states if id not in own]
    for rival_id in policy.replaced(rivals):
        tx.drop_ticket(rival_id)
        if (rival := operations.request_cancel(tx, rival_id, resumable=False)) is not None:
            tx.put_run(evolve(rival, superseded=True))
    number = max((ticket.number for ticket in tickets), default=0) + 1
    tx.put_ticket(Ticket(run_id, conversation, number, tx.now + LEASE))


def standing(tx: Transaction, run_id: str, conversation: str) -> Standing:
    """Renews a queued run's ticket. One that has lapsed holds up nobody, but keeps its number."""
    tickets = tx.tickets(conversation)
    ticket = next((each for each in tickets if each.run_id == run_id), None)
    if ticket is None:
        return Standing.SUPERSEDED
    if ticket.lease_until < tx.now + _RENEW_BELOW:
        tx.put_ticket(evolve(ticket, lease_until=tx.now + LEASE))
    ahead = any(each.number < ticket.number and each.lease_until > tx.now for each in tickets)
    return Standing.BEHIND if ahead or _owned(tx, conversation, but=run_id) else Standing.NEXT


def take(tx: Transaction, run_id: str, conversation: str, *, stopped: bool) -> None:
    """The first part of the commit that gives the run an owner."""
    tx.tickets(conversation)
    if not stopped and not tx.cancels([run_id]) and _owned(tx, conversation, but=run_id):
        raise NotItsTurn
    tx.drop_ticket(run_id)


def _owned(tx: Transaction, conversation: str, *, but: str) -> list[StoredRun]:
    """The runs that have an owner. One whose owner has gone silent is ended here, and so fenced off."""
    runs = (run for run in tx.unfinished_runs(conversation) if run.owner is not None and run.id != but)
    return [run for run in runs if not (operations.has_lapsed(run, tx.now) and operations.reap_if_lapsed(tx, run.id))]
