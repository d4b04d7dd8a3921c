from mycelium import (
    ReconcileResult,
    SideEffectClass,
    SqliteLedgerStorage,
    ToolTransitionBinding,
    ledger_sync,
    record_external_operation,
    side_effect,
)

from benchmarks.guards.service import LEASE, service


class Reconciler:
    def reconcile(self, entry):
        found = service.find(entry.external_operation_ref)
        return ReconcileResult.completed(found) if found else ReconcileResult.not_executed()


def guard(folder, lookup):
    binding = ToolTransitionBinding.for_tool(
        agent_id="support", policy_version="1", side_effect_class=SideEffectClass.NON_IDEMPOTENT_MUTATE
    )

    @ledger_sync(
        storage=SqliteLedgerStorage(folder / "ledger.db"),
        transition_binding=binding,
        lease_ttl=LEASE,
        reconciler=Reconciler() if lookup else None,
    )
    def refund(order):
        record_external_operation(key := f"refund:{order}")
        with side_effect():
            return service.refund(order, key)

    return lambda order, chat: refund(order=order, request_id=f"refund:{order}")
