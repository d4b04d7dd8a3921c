"""The tables that agentfsm itself runs on. Each is drawn in `diagrams/`, and the commands know it by name."""

from agentfsm.machine.effects import EFFECT
from agentfsm.machine.questions import QUESTION
from agentfsm.machine.run import RUN
from agentfsm.machine.shutdown import SHUTDOWN
from agentfsm.machine.step import STEP
from agentfsm.machine.write import WRITE

BUILT_IN = {table.name: table for table in (RUN, STEP, WRITE, EFFECT, QUESTION, SHUTDOWN)}
