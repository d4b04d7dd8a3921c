"""A model's call as a step."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from typing import Any

from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse

from agentfsm import Usage
from agentfsm.extension import hearing
from agentfsm.integrations.core import Policy
from agentfsm.integrations.google_adk.seam import Method, handed_over


class ModelSteps:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._ask = policy.model(_read, usage=_usage)

    async def generate(
        self, method: Method, model: Any, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        """ADK runs a reply's tools before it asks for more, so whole replies are held until the step has ended."""
        self._policy.run()
        partials: asyncio.Queue[LlmResponse | None] = asyncio.Queue()
        asking: Awaitable[list[LlmResponse]] = self._ask(partial(method, model, llm_request, stream=stream), partials)
        if stream:
            asking = task = asyncio.ensure_future(asking)
            task.add_done_callback(lambda _: partials.put_nowait(None))
            try:
                while (response := await partials.get()) is not None:
                    yield response
            finally:
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)
        for response in await asking:
            yield response


async def _read(generate: Callable[[], Any], partials: asyncio.Queue[LlmResponse | None]) -> list[LlmResponse]:
    """It never waits for ADK: Gemini's client hangs up only if the cancel finds it reading."""
    held, hear = list[LlmResponse](), hearing()
    with handed_over():
        async for response in generate():
            hear(_text(response))
            if response.partial and not held:
                partials.put_nowait(response)
            else:
                held.append(response)
    return held


def _usage(responses: list[LlmResponse]) -> Usage | None:
    counts = next((each.usage_metadata for each in reversed(responses) if each.usage_metadata), None)
    if counts is None:
        return None
    output = counts.candidates_token_count
    return Usage(counts.prompt_token_count, None if output is None else output + (counts.thoughts_token_count or 0))


def _text(response: LlmResponse) -> str:
    parts = response.content.parts if response.partial and response.content else None
    return "".join(part.text for part in parts or () if part.text and not part.thought)
