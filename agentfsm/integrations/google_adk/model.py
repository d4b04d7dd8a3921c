"""A model's call as a step."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from typing import Any

from google.adk.models import Gemini
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse

from agentfsm.extension import hearing
from agentfsm.integrations.core import Policy
from agentfsm.integrations.core.seams import Method
from agentfsm.integrations.google_adk.seam import handed_over
from agentfsm.integrations.google_adk.session import Reply, Session


class ModelSteps:
    def __init__(self, policy: Policy) -> None:
        self._ask = policy.model(_read, usage=_usage)

    async def generate(
        self, session: Session, reply: Reply, method: Method, model: Any, llm_request: LlmRequest, stream: bool
    ) -> AsyncGenerator[LlmResponse]:
        """ADK runs a reply's tools before it asks for more, so whole replies are held until the step has ended."""
        partials: asyncio.Queue[LlmResponse | None] = asyncio.Queue()
        asking: Awaitable[list[LlmResponse]] = self._ask(
            partial(method, model, llm_request, stream=stream), partials, reply, **_described(model)
        )
        with session.noticing_a_cancel():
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


async def _read(
    generate: Callable[[], Any], partials: asyncio.Queue[LlmResponse | None], reply: Reply, **_: str
) -> list[LlmResponse]:
    """It never waits for ADK: Gemini's client hangs up only if the cancel finds it reading."""
    held, hear = list[LlmResponse](), hearing()
    reply.begin()
    with handed_over():
        async for response in generate():
            hear(_text(response))
            if response.partial and not held:
                partials.put_nowait(response)
            else:
                held.append(response)
    reply.end(held)
    return held


def _described(model: Any) -> dict[str, str]:
    """For spans."""
    return {"model": model.model, **({"provider": "gcp.gen_ai"} if isinstance(model, Gemini) else {})}


def _usage(responses: list[LlmResponse]) -> Any:
    return next((each.usage_metadata for each in reversed(responses) if each.usage_metadata), None)


def _text(response: LlmResponse) -> str:
    parts = response.content.parts if response.partial and response.content else None
    return "".join(part.text for part in parts or () if part.text and not part.thought)
