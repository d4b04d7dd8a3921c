"""A model's calls as steps."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from typing import Any

from agents import Model, ModelProvider, ModelResponse

from agentfsm.integrations.core import Policy
from agentfsm.integrations.openai_agents.turns import current_turns


class Models:
    def __init__(self, policy: Policy) -> None:
        self.respond = policy.model(_respond, usage=_usage)
        self.stream = policy.model(_stream)

    def guarded(self, model: Any) -> Any:
        """A model that is given by name is guarded by the run's provider."""
        if model is None or type(model) in (str, _GuardedModel):
            return model
        return _GuardedModel(model, self)


async def _respond(model: Model, /, *args: Any, **kwargs: Any) -> ModelResponse:
    return await model.get_response(*args, **kwargs)


async def _stream(model: Model, /, *args: Any, **kwargs: Any) -> Any:
    return model.stream_response(*args, **kwargs)


def _usage(response: ModelResponse) -> Any:
    """The SDK gives zeros for usage that never arrived."""
    usage = response.usage
    return usage if usage.input_tokens or usage.output_tokens else None


class _GuardedModel:
    """Passes for the model in all else, since the SDK treats some kinds of model specially."""

    def __init__(self, model: Model, models: Models) -> None:
        self._model, self._models = model, models

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._model)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _reports_dispatch(self, *, stream: bool) -> bool:
        """The model would report as itself, where the SDK listens for this stand-in."""
        return False

    async def get_response(self, system_instructions: Any, input: Any, *args: Any, **kwargs: Any) -> ModelResponse:
        turns = current_turns()
        turns.begin(input)
        response = await self._models.respond(
            self._model, *args, system_instructions=system_instructions, input=input, **kwargs
        )
        turns.reply = response.output
        return response

    async def stream_response(
        self, system_instructions: Any, input: Any, *args: Any, **kwargs: Any
    ) -> AsyncIterator[Any]:
        turns = current_turns()
        turns.begin(input)
        events = await self._models.stream(self._model, system_instructions, input, *args, **kwargs)
        try:
            async for event in events:
                if event.type == "response.completed":
                    turns.reply = event.response.output
                yield event
        finally:
            if hasattr(events, "aclose"):
                await events.aclose()


class GuardedProvider(ModelProvider):
    def __init__(self, provider: ModelProvider, models: Models, on_use: Callable[[], object] | None = None) -> None:
        self._provider, self._models, self._on_use = provider, models, on_use

    def get_model(self, model_name: str | None) -> Model:
        if self._on_use is not None:
            self._on_use()
            self._on_use = None
        return self._models.guarded(self._provider.get_model(model_name))  # type: ignore[no-any-return]
