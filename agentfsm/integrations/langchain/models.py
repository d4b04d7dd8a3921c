"""What goes on inside a model step."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage
from langchain_core.prompt_values import ChatPromptValue
from langchain_core.tracers.context import register_configure_hook

from agentfsm import Refused, Usage
from agentfsm.extension import active_step, hearing
from agentfsm.integrations.langchain.messages import last_reply
from agentfsm.integrations.langchain.threads import Thread
from agentfsm.providers import as_usage


class _Listener(BaseCallbackHandler):
    """A chat model streams through callbacks, and returns only the whole reply."""

    run_inline = True
    ignore_chain = True

    def __init__(self) -> None:
        self._hear, self._step = hearing(), active_step()

    def on_chat_model_start(self, *_: Any, **__: Any) -> None:
        # No cancel reaches a thread, where middleware inside the step may be retrying.
        if self._step is not None and self._step.interrupted:
            raise Refused

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **_: Any) -> None:
        self._hear(token if chunk is None else chunk.text)


_LISTENER: ContextVar[BaseCallbackHandler | None] = ContextVar("agentfsm.listener", default=None)
register_configure_hook(_LISTENER, inheritable=True)


@contextmanager
def _listening() -> Iterator[None]:
    token = _LISTENER.set(_Listener())
    try:
        yield
    finally:
        _LISTENER.reset(token)


async def ask(handler: Callable[[Any], Awaitable[Any]], request: Any, thread: Thread) -> Any:
    with _listening():
        thread.asked(_reply(response := await handler(request)))
    return response


def ask_sync(handler: Callable[[Any], Any], request: Any, thread: Thread) -> Any:
    with _listening():
        thread.asked(_reply(response := handler(request)))
    return response


def answered(request: Any, thread: Thread) -> Any:
    if isinstance(request, ModelRequest):
        return request.override(messages=thread.answered(request.messages))
    if isinstance(request, ChatPromptValue):
        return thread.answered(request.messages)
    return thread.answered(request) if isinstance(request, list) else request


def _reply(response: Any) -> AIMessage:
    return last_reply(response.result if isinstance(response, ModelResponse) else [response])[0] or AIMessage("")


def usage(response: Any) -> Usage | None:
    return as_usage(_reply(response).usage_metadata)
