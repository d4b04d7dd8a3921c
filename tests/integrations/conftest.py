import pytest

from examples.loopback import Payments, ScriptedModel


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model


@pytest.fixture
def payments():
    with Payments() as payments:
        yield payments


@pytest.fixture(params=["plain", "streamed"])
def stream(request):
    return request.param == "streamed"
