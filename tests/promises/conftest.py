import pytest

import agentfsm as fsm


@pytest.fixture(params=["default", "memory", "sqlite"])
def store(request, tmp_path):
    if request.param == "default":
        yield None
    else:
        with fsm.open_store(":memory:" if request.param == "memory" else tmp_path / "runs.db") as opened:
            yield opened
