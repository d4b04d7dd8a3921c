"""Reads and makes LangChain's messages."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, InvalidToolCall, ToolCall, ToolMessage
from langgraph.types import Command

from agentfsm.integrations.core import Answered, Asked, Result
from agentfsm.integrations.langchain.private import as_content


class WithArtifact(NamedTuple):
    """The model is shown only the content."""

    content: Any
    artifact: Any = None


def tool_message(reply: AIMessage | None, call: ToolCall | InvalidToolCall, result: Result) -> ToolMessage:
    content, artifact = result.value if isinstance(result.value, WithArtifact) else (result.value, None)
    if (own := message_in(content, call)) is not None:
        return own.model_copy(update={"id": result_id(reply, call), "name": own.name or call["name"]})
    shown: Any = as_content(content)
    return ToolMessage(
        shown,
        artifact=artifact,
        id=result_id(reply, call),
        name=call["name"],
        tool_call_id=call["id"],
        status="error" if result.is_error else "success",
    )


def parts(output: Any) -> list[Any]:
    """A tool may answer with a message, a `Command` that holds one, or a list of these."""
    return output if isinstance(output, list) else [output]


def message_in(output: Any, call: ToolCall | InvalidToolCall) -> ToolMessage | None:
    for each in parts(output):
        for message in messages_of(each.update) if isinstance(each, Command) else [each]:
            if isinstance(message, ToolMessage) and message.tool_call_id == call["id"]:
                return message
    return None


def result_id(reply: AIMessage | None, call: ToolCall | InvalidToolCall) -> str | None:
    """The same for each result of a call, so that a resumed tool's replaces the one that the stop has left."""
    return f"{reply.id}-{call['id']}" if reply is not None and reply.id else None


def messages_of(state: Any) -> Sequence[Any]:
    if isinstance(state, list):
        return state
    messages = state.get("messages") if isinstance(state, dict) else getattr(state, "messages", None)
    return messages if isinstance(messages, list | tuple) else ()


def last_reply(messages: Sequence[Any]) -> tuple[AIMessage | None, Sequence[Any]]:
    """With the messages after it."""
    for at in reversed(range(len(messages))):
        if isinstance(messages[at], AIMessage):
            return messages[at], messages[at + 1 :]
    return None, ()


def answers(message: Any) -> str | None:
    return message.get("tool_call_id") if isinstance(message, dict) else getattr(message, "tool_call_id", None)


def exchanges(messages: Sequence[Any]) -> Iterator[Asked | Answered]:
    for message in messages:
        if isinstance(message, AIMessage):
            yield from (Asked(call["id"], call["name"], call["args"]) for call in message.tool_calls)
        elif isinstance(message, ToolMessage):
            yield Answered(message.tool_call_id, message.content, message.status == "error")
