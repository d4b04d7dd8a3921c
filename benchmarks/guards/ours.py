import agentfsm as fsm
from benchmarks.guards.service import service


def find(effect):
    found = service.find(effect.idempotency_key)
    return fsm.Applied(found) if found else fsm.NotApplied()


def guard(folder, lookup):
    store = fsm.open_store(folder / "runs.db")

    @fsm.write(
        subject=lambda order: order, once=True, not_applied=ConnectionRefusedError, reconcile=find if lookup else None
    )
    def refund(order):
        return service.refund(order, fsm.current_step().idempotency_key)

    return lambda order, chat: fsm.Run(conversation=chat, store=store).execute_sync(lambda: refund(order))
