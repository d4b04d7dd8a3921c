"""Real HTTP servers on loopback for the examples, tests and benchmarks. Standard library only."""

from .model import ScriptedModel
from .payments import Payments
from .script import Call, Message, Reply, Request

__all__ = ["Call", "Message", "Payments", "Reply", "Request", "ScriptedModel"]
