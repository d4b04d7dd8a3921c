"""The shipped suite, for the agent in each file of `adapters/`."""

from importlib import import_module
from pathlib import Path

import pytest

from agentfsm.testing.conformance import Conformance

ADAPTERS = sorted(path.stem for path in (Path(__file__).parent / "adapters").glob("[!_]*.py"))


class TestEach(Conformance):
    @pytest.fixture(params=ADAPTERS, autouse=True)
    def adapter(self, request):
        self.agent_class = import_module(f"tests.integrations.adapters.{request.param}").Agent
