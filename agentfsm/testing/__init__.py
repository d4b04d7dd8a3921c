"""Test a machine's table, and test an agent by stopping it everywhere."""

from agentfsm.testing.checking import CheckFailed, check
from agentfsm.testing.spec import Spec
from agentfsm.testing.tables import table_tests

__all__ = ["CheckFailed", "Spec", "check", "table_tests"]
