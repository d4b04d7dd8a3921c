"""Runs an agent under the machine.

A step's path: `decorators` → `calls` (the caller's side) → `execution` (the run's table) → `step` (its own table) →
`work` (the user's code, detached). A write goes on through `write` → `ledger` → `keeper` to the store.
"""
