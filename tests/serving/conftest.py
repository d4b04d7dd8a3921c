import threading
from contextlib import ExitStack

import pytest
import uvicorn

import agentfsm as fsm
from tests.integrations.conftest import model, payments  # noqa: F401
from tests.serving.browserless import Client
from tests.serving.shop import application, listening, shop_agent


@pytest.fixture
def runs():
    return fsm.Supervisor()


@pytest.fixture
def serve(model, payments, runs):  # noqa: F811
    """Starts uvicorn on a thread, and gives a client of it."""

    def serve(agent=None, runs=runs, **options):
        app = application(agent or shop_agent(model.openai_url, payments.url), runs, **options)
        server, (listener, url) = uvicorn.Server(uvicorn.Config(app, log_config=None)), listening()
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        return stack.enter_context(Client(url))

    with ExitStack() as stack:
        yield serve
    assert model.rejected == []
