"""What a person or another process can do to a run, with nothing but its store. These calls block briefly."""

import getpass

from agentfsm.machine.codec import dumps
from agentfsm.machine.effects import Applied, Effect, NotApplied, Verdict
from agentfsm.runtime.base.environment import ENVIRONMENT
from agentfsm.runtime.base.limits import text
from agentfsm.store import operations
from agentfsm.store.protocol import Store


def checked_store(store: Store | None) -> Store:
    if store is None:
        return ENVIRONMENT.get().store
    if not hasattr(store, "transaction"):
        raise TypeError(f"store must be a store, not a {type(store).__name__}. Write store=fsm.open_store(...).")
    return store


def resolve(key: str, verdict: Verdict, store: Store | None = None, *, by: str | None = None) -> Effect:
    """The reviewer's verdict on an uncertain write. It is journalled with `by`, by default the user's login name."""
    if not isinstance(verdict, Applied | NotApplied):
        raise TypeError(f"The verdict must be Applied(result) or NotApplied(), not {verdict!r}.")
    store, applied = checked_store(store), isinstance(verdict, Applied)
    result = dumps(verdict.result) if isinstance(verdict, Applied) else None
    with store.transaction(durable=True) as tx:
        by = by or getpass.getuser()
        return operations.resolve(tx, text("key", key), applied=applied, result=result, by=by, journal=store.keeps_runs)


def uncertain(store: Store | None = None) -> list[Effect]:
    """The writes that await a verdict, the oldest first."""
    with checked_store(store).transaction(write=False) as tx:
        return operations.awaiting_review(tx)


def cancel(run_id: str, *, store: Store, resumable: bool = False) -> None:
    """Cancels a run in whichever process has it, or as soon as it starts."""
    if not checked_store(store).keeps_runs:
        raise ValueError("Cancelling by id needs a store that keeps runs. Give the run store=fsm.open_store(...).")
    with store.transaction(durable=True) as tx:
        operations.request_cancel(tx, text("run_id", run_id), resumable=resumable)
