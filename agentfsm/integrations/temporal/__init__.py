"""Runs an unchanged agent on Temporal, which places and retries the work while the ledger makes its retries safe."""

from agentfsm.integrations.temporal.agent import RemoteRun, TemporalAgent

__all__ = ["RemoteRun", "TemporalAgent"]
