import gc
import os
import signal
import sys

import pytest

# No framework may export traces from a test.
os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")
# A shell starts background jobs with SIGINT ignored, and the processes that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module", autouse=True)
def _small_heap():
    """With every framework imported, one full collection would stall a test for longer than some of its bounds."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _no_closing_on_another_tests_loop():
    """An SDK's client that is collected closes itself on whichever loop is running then, which fails that test."""
    for sdk in ("openai", "anthropic"):
        if clients := sys.modules.get(f"{sdk}._base_client"):
            del clients.AsyncHttpxClientWrapper.__del__


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param
