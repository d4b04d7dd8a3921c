import pytest
from temporalio.client import Client

from examples.loopback import Payments
from tests.scale.fleet import Fleet


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def payments():
    with Payments() as service:  # It ignores keys, so a second request is a second refund.
        yield service


@pytest.fixture
async def client(temporal, anyio_backend):
    return await Client.connect(temporal.address)


@pytest.fixture
def fleet(temporal, postgres):
    with Fleet(temporal, postgres) as fleet:
        yield fleet
