"""The tests, with their fixtures."""

from collections.abc import AsyncIterator, Iterator

import pytest

from agentfsm.testing.conformance.chat import Agent, Chat
from agentfsm.testing.conformance.features import Features
from agentfsm.testing.conformance.offers import Offers
from agentfsm.testing.conformance.ordinary import OrdinaryDay
from agentfsm.testing.conformance.stops import Stops
from agentfsm.testing.conformance.writes import Writes
from agentfsm.testing.loopback import Payments, ScriptedModel


@pytest.mark.anyio
class Conformance(OrdinaryDay, Stops, Writes, Features, Offers):
    """Subclass it under a name that pytest collects, and set `agent_class`."""

    agent_class: type[Agent]

    @pytest.fixture
    def anyio_backend(self) -> str:
        return "asyncio"

    @pytest.fixture(params=[False, True], ids=["plain", "streamed"])
    def stream(self, request: pytest.FixtureRequest) -> bool:
        return bool(request.param)

    @pytest.fixture
    def model(self) -> Iterator[ScriptedModel]:
        with ScriptedModel() as model:
            yield model

    @pytest.fixture
    def payments(self) -> Iterator[Payments]:
        with Payments() as payments:
            yield payments

    @pytest.fixture
    async def chat(self, stream: bool, model: ScriptedModel, payments: Payments) -> AsyncIterator[Chat]:
        async with Chat(self.agent_class, stream, model, payments) as chat:
            yield chat
