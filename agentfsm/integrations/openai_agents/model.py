"""A model's calls as steps."""

from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from agents import Model, ModelProvider, ModelResponse, OpenAIChatCompletionsModel, OpenAIResponsesModel

from agentfsm.extension import is_unguarded
from agentfsm.integrations.core import Offering, Policy
from agentfsm.integrations.openai_agents.private import StandInModel
from agentfsm.integrations.openai_agents.tools import name_of, stepping, trigger_tool
from agentfsm.integrations.openai_agents.turns import current_turns

_POSITIONAL = ("system_instructions", "input", "model_settings", "tools", "output_schema", "handoffs", "tracing")
"""The parameters of a model's two methods that the SDK may give by position."""


class Models:
    def __init__(self, policy: Policy, tool_names: Callable[[], Iterable[str]]) -> None:
        """`tool_names` gives those of all the agents that are guarded together."""
        self._policy, self._tool_names = policy, tool_names
        self.respond = policy.model(_respond, usage=_usage)
        self.stream = policy.model(_stream)

    def guarded(self, model: Any) -> Any:
        """A model that is given by name is guarded by the run's provider."""
        if model is None or type(model) in (str, _GuardedModel):
            return model
        return _GuardedModel(model, self)

    def prepared(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[[], Any]:
        """The model's call, which begins a turn."""
        request = {**dict(zip(_POSITIONAL, args, strict=False)), **kwargs}
        current_turns().asking(request["input"])
        offering = Offering(self._policy, stepping(request["tools"]), self._tool_names())
        if offering.changes_anything:
            request.update(_offered(request, offering))
        by_position = [request.pop(name) for name in _POSITIONAL[: len(args)]]
        return partial(method, *by_position, **request)


def _offered(request: dict[str, Any], offering: Offering) -> dict[str, Any]:
    tools = [tool for tool in request["tools"] if offering.keeps(name_of(tool))]
    tools += [trigger_tool(name, description) for name, description in offering.triggers.items()]
    handoffs = request["handoffs"] if offering.keeps() else []
    settings = request["model_settings"]
    if not (tools or handoffs) or (isinstance(settings.tool_choice, str) and offering.withholds(settings.tool_choice)):
        settings = replace(settings, tool_choice=None)
    instructions = offering.after(request["system_instructions"])
    return {"system_instructions": instructions, "model_settings": settings, "tools": tools, "handoffs": handoffs}


async def _respond(ask: Callable[[], Any], **_: str) -> Any:
    current_turns().next_reply()
    return await ask()


async def _stream(ask: Callable[[], Any], **_: str) -> Any:
    current_turns().next_reply()
    return ask()


def _usage(response: ModelResponse) -> Any:
    """The SDK gives zeros for usage that never arrived."""
    usage = response.usage
    return usage if usage.input_tokens or usage.output_tokens else None


class _GuardedModel(StandInModel):
    """Passes for the model in all else, since the SDK treats some kinds of model specially."""

    def __init__(self, model: Model, models: Models) -> None:
        self._model, self._models = model, models

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._model)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    async def get_response(self, *args: Any, **kwargs: Any) -> Any:
        if is_unguarded():
            return await self._model.get_response(*args, **kwargs)
        ask = self._models.prepared(self._model.get_response, *args, **kwargs)
        response = await self._models.respond(ask, **_described(self._model))
        current_turns().replied(response.output)
        return response

    def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        return self._model.stream_response(*args, **kwargs) if is_unguarded() else self._events(*args, **kwargs)

    async def _events(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        turns, ask = current_turns(), self._models.prepared(self._model.stream_response, *args, **kwargs)
        events = await self._models.stream(ask, **_described(self._model))
        try:
            async for event in events:
                if event.type == "response.completed":
                    turns.replied(event.response.output)
                yield event
        finally:
            if hasattr(events, "aclose"):
                await events.aclose()


def _described(model: Model) -> dict[str, str]:
    """For spans."""
    if isinstance(model, OpenAIResponsesModel | OpenAIChatCompletionsModel):
        return {"provider": "openai", "model": model.model}
    return {}


class GuardedProvider(ModelProvider):
    def __init__(self, provider: ModelProvider, models: Models, on_use: Callable[[], object] | None = None) -> None:
        self._provider, self._models, self._on_use = provider, models, on_use

    def get_model(self, model_name: str | None) -> Model:
        if self._on_use is not None:
            self._on_use()
            self._on_use = None
        return self._models.guarded(self._provider.get_model(model_name))  # type: ignore[no-any-return]
