"""An AI agent's run as an explicit finite state machine."""

from agentfsm.machine.definition import Definition, Row
from agentfsm.machine.engine import Machine, TransitionRefused
from agentfsm.machine.run import RUN
from agentfsm.machine.step import STEP

__all__ = ["RUN", "STEP", "Definition", "Machine", "Row", "TransitionRefused"]
