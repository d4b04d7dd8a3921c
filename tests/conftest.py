import os

import pytest

# No framework may export traces from a test.
os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param
