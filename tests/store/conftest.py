import pytest

from agentfsm.store import open_store

POSTGRES = pytest.param("postgres", marks=pytest.mark.scale)


def locate(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return ":memory:" if request.param == "memory" else str(tmp_path / "runs.db")


@pytest.fixture(params=["memory", "sqlite", POSTGRES])
def store(request, tmp_path):
    with open_store(locate(request, tmp_path)) as store:
        yield store


@pytest.fixture(params=["sqlite", POSTGRES])
def location(request, tmp_path):
    """Where there is no store yet, and several processes can share one."""
    return locate(request, tmp_path)
