import pytest

import agentfsm as fsm
from tests.phases.shop import Shop
from tests.runtime.conftest import release as release
from tests.runtime.conftest import store as store


@pytest.fixture
def shop():
    shop = Shop()
    yield shop
    shop.release.set()


@pytest.fixture
def durable(tmp_path):
    with fsm.open_store(tmp_path / "durable.db") as opened:
        yield opened
