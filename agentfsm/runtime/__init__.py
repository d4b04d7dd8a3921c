"""Runs an agent under the tables. Each folder imports only those below it.

api          Run, the decorators, Supervisor, review, run_process
lifecycle    one attempt at a run: its agent and its shutdown
writes       a write's stages, the attempt's view of the ledger, reconciliation
steps        the caller's side of a step, admission, questions, streams
persistence  a run's session with its store
base         an attempt's machine and journal, detached tasks, budgets, errors
"""
