"""The scripted model and the payment service that the examples run against."""

from agentfsm.testing.loopback import Call, Message, Payments, Reply, Request, ScriptedModel

__all__ = ["Call", "Message", "Payments", "Reply", "Request", "ScriptedModel"]
