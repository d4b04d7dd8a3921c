"""A model's calls as steps."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.messages import InstructionPart, ModelResponse, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.tools import ToolDefinition

from agentfsm import StepTimedOut, Usage
from agentfsm.integrations.core import Policy, no_arguments
from agentfsm.integrations.pydantic_ai.history import Turns


class Models:
    def __init__(self, policy: Policy) -> None:
        self._ask = policy.model(_ask, usage=_usage)

    def guarded(self, model: Model, turns: Turns) -> Model:
        """Each model of a `FallbackModel` takes its own step, so that one which times out leaves time for the next."""
        if not isinstance(model, FallbackModel):
            return _GuardedModel(model, turns, self._ask)
        fallback = copy(model)
        fallback.models = [self.guarded(each, turns) for each in model.models]
        return fallback


async def _ask(turns: Turns, request: Callable[[], Awaitable[ModelResponse]], **_: str) -> ModelResponse:
    turns.next_reply()
    return await request()


class _ModelTimedOut(ModelAPIError, StepTimedOut):
    """Pydantic AI falls back only on an error of its own."""

    def __init__(self, model_name: str, message: str, limit: str = "timeout") -> None:
        super().__init__(model_name, message)
        self.limit = limit


class _GuardedModel(WrapperModel):
    def __init__(self, wrapped: Model, turns: Turns, ask: Callable[..., Awaitable[ModelResponse]]) -> None:
        super().__init__(wrapped)
        self._turns, self._ask = turns, ask

    async def request(
        self, messages: Any, model_settings: Any, model_request_parameters: ModelRequestParameters
    ) -> ModelResponse:
        request = partial(self.wrapped.request, messages, *self._offered(model_settings, model_request_parameters))
        with self._timing_out():
            return await self._ask(self._turns, request, provider=self.system, model=self.model_name)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: Any,
        model_settings: Any,
        model_request_parameters: ModelRequestParameters,
        *args: Any,
        **kwargs: Any,
    ) -> AsyncIterator[StreamedResponse]:
        offered = self._offered(model_settings, model_request_parameters)

        async def open_stream(**_: str) -> Any:
            self._turns.next_reply()
            return self.wrapped.request_stream(messages, *offered, *args, **kwargs)

        step = self._turns.policy.model(open_stream, usage=lambda _: _usage(stream), text=_text)
        with self._timing_out():
            async with await step(provider=self.system, model=self.model_name) as stream:
                yield stream

    def _offered(self, settings: Any, parameters: ModelRequestParameters) -> tuple[Any, ModelRequestParameters]:
        if not (offering := self._turns.offering()).changes_anything:
            return settings, parameters
        tools = [tool for tool in parameters.function_tools if offering.keeps(tool.name)]
        for name, description in offering.triggers.items():
            tools.append(ToolDefinition(name=name, description=description, parameters_json_schema=no_arguments()))
        instructions = parameters.instruction_parts
        if offering.instructions:
            instructions = [*(instructions or ()), InstructionPart(offering.instructions, dynamic=True)]
        if settings and not tools:
            settings = {name: value for name, value in settings.items() if name != "tool_choice"}
        hosted = parameters.native_tools if offering.keeps() else []
        return settings, replace(parameters, function_tools=tools, native_tools=hosted, instruction_parts=instructions)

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
        case PartStartEvent(part=TextPart(content=text)):
            return text
        case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
            return text
    return None
