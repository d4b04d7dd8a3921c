"""What goes on inside a model step."""

import json
import re
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from langchain.agents.middleware import ModelResponse
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage
from langchain_core.tracers.context import register_configure_hook

from agentfsm import Refused
from agentfsm.extension import active_step, hearing
from agentfsm.integrations.core.seams import setting
from agentfsm.integrations.langchain.messages import last_reply
from agentfsm.integrations.langchain.threads import Thread

_FINISH_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "status")
_GOOD_FINISH = re.compile(r"(stop|stop_sequence|end_turn|eos|eos_token|completed?|tool_calls?|tool_use|function_call)+")
"""Where two chunks of a stream give the reason, LangChain joins them."""
_BROKEN_OFF = "agentfsm_broken_off"


class _Listener(BaseCallbackHandler):
    """A chat model streams through callbacks, and returns only the whole reply."""

    run_inline = True
    ignore_chain = True

    def __init__(self) -> None:
        self._hear, self._step = hearing(), active_step()
        self._arguments: dict[object, str] = {}

    def on_chat_model_start(self, *_: Any, **__: Any) -> None:
        # No cancel reaches a thread, where middleware inside the step may be retrying.
        if self._step is not None and self._step.interrupted:
            raise Refused
        self._arguments.clear()

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **_: Any) -> None:
        self._hear(token if chunk is None else chunk.text)
        for piece in getattr(getattr(chunk, "message", None), "tool_call_chunks", ()):
            call = object() if piece["index"] is None else piece["index"]
            self._arguments[call] = self._arguments.get(call, "") + (piece["args"] or "")

    def heard_whole_calls(self) -> bool:
        try:
            return all(json.loads(text) is not None for text in self._arguments.values())
        except ValueError, RecursionError:
            return False


_LISTENER: ContextVar[BaseCallbackHandler | None] = ContextVar("agentfsm.listener", default=None)
register_configure_hook(_LISTENER, inheritable=True)


async def ask(handler: Callable[[Any], Awaitable[Any]], request: Any, thread: Thread, **_: str) -> Any:
    thread.listen()
    with setting(_LISTENER, listener := _Listener()):
        return _heard(await handler(request), listener, thread)


def ask_sync(handler: Callable[[Any], Any], request: Any, thread: Thread, **_: str) -> Any:
    thread.listen()
    with setting(_LISTENER, listener := _Listener()):
        return _heard(handler(request), listener, thread)


def _heard(response: Any, listener: _Listener, thread: Thread) -> Any:
    reply = _reply(response)
    if reply.tool_calls and _finish(reply) is None and not listener.heard_whole_calls():
        reply.response_metadata[_BROKEN_OFF] = True  # In the message, since another run may resume from it.
    thread.replied(reply)
    return response


def is_whole(reply: AIMessage) -> bool:
    """LangChain completes the JSON of a streamed call, so `"cents": 5` would be sent for `"cents": 500`."""
    finish = _finish(reply)
    return _BROKEN_OFF not in reply.response_metadata if finish is None else bool(_GOOD_FINISH.fullmatch(finish))


def _finish(reply: AIMessage) -> str | None:
    return next((str(reason).lower() for key in _FINISH_KEYS if (reason := reply.response_metadata.get(key))), None)


def _reply(response: Any) -> AIMessage:
    return last_reply(response.result if isinstance(response, ModelResponse) else [response])[0] or AIMessage("")


def usage(response: Any) -> Any:
    return _reply(response).usage_metadata
