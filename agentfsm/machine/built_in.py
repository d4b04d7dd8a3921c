"""The tables that agentfsm itself runs on. Each is drawn in `diagrams/`, and the commands know it by name."""

from agentfsm.machine.run import RUN
from agentfsm.machine.step import STEP

BUILT_IN = {table.name: table for table in (RUN, STEP)}
