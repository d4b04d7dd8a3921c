import pytest

import agentfsm as fsm
from agentfsm.store.memory import MemoryStore
from tests.runtime.kit import Flag


@pytest.fixture
def release():
    """Lets go of whatever a test has left hanging."""
    flag = Flag()
    yield flag
    flag.set()


@pytest.fixture(params=["default", "sqlite"])
def store(request, tmp_path):
    if request.param == "default":
        yield MemoryStore()
    else:
        with fsm.open_store(tmp_path / "runs.db") as opened:
            yield opened
