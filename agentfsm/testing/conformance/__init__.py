"""What every integration must do, as pytest tests that run its real framework against servers on loopback.

class TestMyFramework(Conformance):
    agent_class = MyAgent
"""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{name}" for name in ("chat", "features", "offers", "ordinary", "stops", "writes"))
)

from agentfsm.testing.conformance.chat import Agent  # noqa: E402
from agentfsm.testing.conformance.suite import Conformance  # noqa: E402

__all__ = ["Agent", "Conformance"]
