"""Keeps the history of a LangGraph thread true. A graph that is stopped leaves its last tool calls unanswered."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.constants import CONFIG_KEY_CHECKPOINTER
from langgraph.prebuilt.tool_node import msg_content_output
from langgraph.types import Command

from agentfsm.integrations.core import Policy, Result
from agentfsm.integrations.core.framework import Calls
from agentfsm.runtime.execution import Execution

NO_RECORD = Result("There is no record of what became of this call. It may have happened.", True)

_NO_TASK = "00000000-0000-0000-0000-000000000000"
"""LangGraph keeps a `Command(update=...)` under this task id. It applies that to the state that it reads, resumes or
adds a new turn to, through the graph's own reducer."""

_OPEN: dict[tuple[Execution, int, Any, str], Thread] = {}


class WithArtifact(NamedTuple):
    """The model is shown only the content."""

    content: Any
    artifact: Any = None


class Thread:
    """What one run knows of the tool calls in one thread."""

    failed = False
    """A tool call has raised an error, which the agent may have caught."""

    def __init__(self, policy: Policy, saver: Any = None, config: Any = None) -> None:
        self.calls = Calls(policy)
        self.outputs: dict[str | None, ToolMessage] = {}
        self.state_at: tuple[str, Sequence[Any]] = ("", ())
        """A checkpoint's id, and the messages that its tools were given."""
        self._execution = policy.caller().execution
        self._saver: BaseCheckpointSaver[Any] = saver
        self._config: RunnableConfig = config

    @classmethod
    def of(cls, policy: Policy, config: RunnableConfig | None, *, sync: bool) -> Thread:
        """For the node that has this config."""
        where = (config or {}).get("configurable", {})
        if not isinstance(saver := where.get(CONFIG_KEY_CHECKPOINTER), BaseCheckpointSaver):
            return cls(policy)
        execution, graph = policy.caller().execution, where["checkpoint_ns"].rpartition("|")[0]
        key = execution, id(saver), where["thread_id"], graph
        new = cls(policy, saver, {"configurable": {"thread_id": where["thread_id"], "checkpoint_ns": graph}})
        if (thread := _OPEN.setdefault(key, new)) is new:
            execution.run.on_dispose(lambda: _OPEN.pop(key)._mend_sync() if sync else _OPEN.pop(key)._mend())
        return thread

    def asked(self, reply: AIMessage) -> None:
        for call in reply.tool_calls:  # Some models use the same ids in each reply.
            self.calls.tries[call["id"]] = []
            self.outputs.pop(call["id"], None)

    def answered(self, messages: Sequence[Any]) -> list[Any]:
        """For the model: one result for each call, even if the checkpoint couldn't be mended, as after a crash."""
        valid: list[Any] = []
        reply, results = None, dict[str | None, Any]()
        for message in (*messages, None):
            if reply is not None and (call_id := _answers(message)) is not None:
                results[call_id] = message
                continue
            if reply is not None:
                valid += results.values()
                valid += [self._result(reply, call) for call in reply.tool_calls if call["id"] not in results]
            reply, results = message if isinstance(message, AIMessage) else None, {}
            valid.append(message)
        return valid[:-1]

    def _result(self, reply: AIMessage, call: ToolCall) -> ToolMessage:
        result = self.calls.result(call["id"]) if call["id"] in self.calls.tries else NO_RECORD
        return self.outputs.get(call["id"]) or tool_message(reply, call, result)

    def _needs_mending(self) -> bool:
        """A graph that waits at an interrupt has open calls too, and they must stay so."""
        return self.failed or self._execution.machine.stop_reason != "finish"

    async def _mend(self) -> None:
        saved = await self._saver.aget_tuple(self._config) if self._needs_mending() else None
        if saved and (writes := self._writes(saved)):
            await self._saver.aput_writes(saved.config, writes, _NO_TASK)

    def _mend_sync(self) -> None:
        saved = self._saver.get_tuple(self._config) if self._needs_mending() else None
        if saved and (writes := self._writes(saved)):
            self._saver.put_writes(saved.config, writes, _NO_TASK)

    def _writes(self, saved: CheckpointTuple) -> list[tuple[str, Any]]:
        checkpoint_id, messages = self.state_at
        tools_began = checkpoint_id == saved.checkpoint["id"]
        reply, after = last_reply(messages if tools_began else messages_of(saved.checkpoint["channel_values"]))
        if reply is None or not all(isinstance(message, ToolMessage) for message in after):
            return []
        answered = {each.tool_call_id for each in after}
        if tools_began:  # What an earlier stop has said of a call is out of date if it has been tried since.
            answered -= {each.tool_call_id for each in after if each.status == "error"} & self.calls.tries.keys()
        results = [self._result(reply, call) for call in reply.tool_calls if call["id"] not in answered]
        # Writes are stored by their position, and none is overwritten.
        earlier = [(channel, value) for task, channel, value in saved.pending_writes or () if task == _NO_TASK]
        return [*earlier, ("messages", results)] if results else []


def tool_message(reply: AIMessage | None, call: ToolCall, result: Result) -> ToolMessage:
    content, artifact = result.value if isinstance(result.value, WithArtifact) else (result.value, None)
    own = message_in(content, call)
    shown: Any = msg_content_output(content) if own is None else own.content
    return ToolMessage(
        shown,
        artifact=artifact,
        id=result_id(reply, call),
        name=call["name"],
        tool_call_id=call["id"],
        status="error" if result.is_error else "success",
    )


def message_in(output: Any, call: ToolCall) -> ToolMessage | None:
    """A tool may answer with a message, a `Command` that holds one, or a list of these."""
    for each in output if isinstance(output, list) else [output]:
        for message in messages_of(each.update) if isinstance(each, Command) else [each]:
            if isinstance(message, ToolMessage) and message.tool_call_id == call["id"]:
                return message
    return None


def result_id(reply: AIMessage | None, call: ToolCall) -> str | None:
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


def _answers(message: Any) -> str | None:
    return message.get("tool_call_id") if isinstance(message, dict) else getattr(message, "tool_call_id", None)
