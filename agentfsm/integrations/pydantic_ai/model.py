"""A model's calls as steps."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from copy import copy
from typing import Any

from pydantic_ai import messages
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.models import Model, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from agentfsm import StepTimedOut, Usage
from agentfsm.integrations.core import Invocation


def guarded_model(model: Model, invocation: Invocation) -> Model:
    """Each model of a `FallbackModel` takes a step of its own, so that one which times out leaves time for the next."""
    if not isinstance(model, FallbackModel):
        return _GuardedModel(model, invocation)
    fallback = copy(model)
    fallback.models = [guarded_model(each, invocation) for each in model.models]
    return fallback


class _ModelTimedOut(ModelAPIError, StepTimedOut):
    """Pydantic AI falls back only on an error of its own."""

    def __init__(self, model_name: str, message: str, limit: str = "timeout") -> None:
        super().__init__(model_name, message)
        self.limit = limit


class _GuardedModel(WrapperModel):
    def __init__(self, wrapped: Model, invocation: Invocation) -> None:
        super().__init__(wrapped)
        self._invocation = invocation

    async def request(self, *args: Any, **kwargs: Any) -> messages.ModelResponse:
        async def ask(**_: str) -> messages.ModelResponse:
            self._invocation.next_reply()
            return await self.wrapped.request(*args, **kwargs)

        with self._timing_out():
            return await self._invocation.policy.model(ask, usage=_usage)(provider=self.system, model=self.model_name)

    @asynccontextmanager
    async def request_stream(self, *args: Any, **kwargs: Any) -> AsyncIterator[StreamedResponse]:
        async def open_stream(**_: str) -> Any:
            self._invocation.next_reply()
            return self.wrapped.request_stream(*args, **kwargs)

        step = self._invocation.policy.model(open_stream, usage=lambda _: _usage(stream), text=_text)
        with self._timing_out():
            async with await step(provider=self.system, model=self.model_name) as stream:
                yield stream

    @contextmanager
    def _timing_out(self) -> Iterator[None]:
        try:
            yield
        except StepTimedOut as error:
            raise _ModelTimedOut(self.model_name, str(error), error.limit) from error


def _usage(reply: Any) -> Usage | None:
    usage = reply.usage
    return Usage(usage.input_tokens, usage.output_tokens) if usage.input_tokens or usage.output_tokens else None


def _text(event: Any) -> str | None:
    match event:
        case messages.PartStartEvent(part=messages.TextPart(content=text)):
            return text
        case messages.PartDeltaEvent(delta=messages.TextPartDelta(content_delta=text)):
            return text
    return None
