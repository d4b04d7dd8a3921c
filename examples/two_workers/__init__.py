"""A refund agent on two Temporal workers that share a PostgreSQL store. docs/scaling.md says how to start the servers.

AGENTFSM_STORE=postgresql://... TEMPORAL_ADDRESS=127.0.0.1:7233 python -m examples.two_workers
"""
