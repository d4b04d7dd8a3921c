import pytest

from tests.cli.terminal import Terminal


@pytest.fixture
def cli(tmp_path):
    with Terminal(tmp_path) as terminal:
        yield terminal
