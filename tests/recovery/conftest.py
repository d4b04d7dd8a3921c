import pytest

from tests.recovery.shop import Shop


@pytest.fixture
def shop(tmp_path):
    with Shop(tmp_path) as shop:
        yield shop
