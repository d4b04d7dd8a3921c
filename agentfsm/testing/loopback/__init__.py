"""Real HTTP servers on loopback that play a model and a payment service. Standard library only."""

from .model import ScriptedModel
from .payments import Payments
from .script import Call, Message, Reply, Request

__all__ = ["Call", "Message", "Payments", "Reply", "Request", "ScriptedModel"]
