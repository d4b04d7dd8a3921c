from datetime import timedelta

import ctrlrun
from ctrlrun.transport import HTTPConnection

from benchmarks.guards.service import LEASE, service

POLICY = """
schema: ctrlrun.policy/v2
actions:
  payments.refund:
    rules:
      - decision: allow
"""


def find(key):
    return "committed" if service.find(key) else "not_executed"


def guard(folder, lookup):
    (folder / "ctrlrun.yaml").write_text(POLICY)
    control = ctrlrun.Control.from_file(folder / "ctrlrun.yaml")
    options = {"reconcile": find, "reconcile_eagerly": True} if lookup else {}

    @ctrlrun.protect(
        "payments.refund", effect="refund:{order}", lease=timedelta(seconds=LEASE), control=control, **options
    )
    def refund(order):
        return service.refund(order, f"refund:{order}", HTTPConnection)

    def in_a_chat(order, chat):
        with ctrlrun.context(agent="support"):
            return refund(order)

    return in_a_chat
