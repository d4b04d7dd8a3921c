"""Test a machine's table, and test an agent by stopping it everywhere."""

from agentfsm.testing.checking import CheckFailed, check
from agentfsm.testing.clock import VirtualClock
from agentfsm.testing.everywhere import TrialFailed, stop_everywhere
from agentfsm.testing.fakes import FakeService, Hang, LostReply
from agentfsm.testing.recording import Recording, read_recordings
from agentfsm.testing.spec import Spec
from agentfsm.testing.tables import table_tests
from agentfsm.testing.trial import Trial

__all__ = [
    "CheckFailed",
    "FakeService",
    "Hang",
    "LostReply",
    "Recording",
    "Spec",
    "Trial",
    "TrialFailed",
    "VirtualClock",
    "check",
    "read_recordings",
    "stop_everywhere",
    "table_tests",
]
