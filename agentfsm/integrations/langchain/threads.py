"""Keeps the history of a LangGraph thread true. A graph that is stopped leaves its last tool calls unanswered."""

from __future__ import annotations

from asyncio import Event
from collections.abc import Sequence
from typing import Any
from uuid import NAMESPACE_OID, uuid5

from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.constants import CONFIG_KEY_CHECKPOINTER
from langgraph.types import Command

from agentfsm import Run
from agentfsm.extension import RunControl
from agentfsm.integrations.core import NEVER_STARTED, Policy, Result
from agentfsm.integrations.core.framework import Calls
from agentfsm.integrations.langchain.messages import answers, last_reply, messages_of, parts, tool_message

NO_RECORD = Result("There is no record of what became of this call. It may have happened.", True)
UNREADABLE = Result("This call was not made, because its arguments are not valid JSON.", True)

_NO_TASK = "00000000-0000-0000-0000-000000000000"
"""LangGraph keeps a `Command(update=...)` under this task id. It applies that to the state that it reads, resumes or
adds a new turn to, through the graph's own reducer."""

_OPEN: dict[tuple[Run, int, Any, str], Thread] = {}


class Thread:
    """What one run knows of the tool calls in one thread."""

    unanswered = False
    """A tool call has raised an error or an interrupt, so the graph may return with its siblings' results unsaved."""

    def __init__(self, policy: Policy, saver: Any = None, config: Any = None) -> None:
        self.calls = Calls(policy)
        self.outputs: dict[str | None, Any] = {}
        self.served: dict[str, list[Event]] = {}
        """For each task of the graph, the ends of its tool calls."""
        self.waiting: set[str | None] = set()
        """The calls that wait at an interrupt. They stay open if the graph returns."""
        self._asked: set[str | None] = set()
        self.state_at: tuple[str, Sequence[Any]] = ("", ())
        """A checkpoint's id, and the messages that its tools were given."""
        self._control = RunControl(policy.run())
        self._saver: BaseCheckpointSaver[Any] = saver
        self._config: RunnableConfig = config

    @classmethod
    def of(cls, policy: Policy, config: RunnableConfig | None, *, sync: bool) -> Thread:
        """For the node that has this config."""
        where = (config or {}).get("configurable", {})
        if not isinstance(saver := where.get(CONFIG_KEY_CHECKPOINTER), BaseCheckpointSaver):
            return cls(policy)
        run, graph = policy.run(), where["checkpoint_ns"].rpartition("|")[0]
        key = run, id(saver), where["thread_id"], graph
        new = cls(policy, saver, {"configurable": {"thread_id": where["thread_id"], "checkpoint_ns": graph}})
        if (thread := _OPEN.setdefault(key, new)) is new:
            run.on_dispose(lambda: _OPEN.pop(key)._mend_sync() if sync else _OPEN.pop(key)._mend())
        return thread

    def asked(self, reply: AIMessage) -> None:
        for call in reply.tool_calls:  # Some models use the same ids in each reply.
            self._asked.add(call["id"])
            self.calls.tries[call["id"]] = []
            self.outputs.pop(call["id"], None)

    def answered(self, messages: Sequence[Any]) -> list[Any]:
        """For the model: one result for each call, even if the checkpoint couldn't be mended, as after a crash."""
        valid: list[Any] = []
        reply, results = None, dict[str | None, Any]()
        for message in (*messages, None):
            if reply is not None and (call_id := answers(message)) is not None:
                results[call_id] = message
                continue
            if reply is not None:
                valid += results.values()
                valid += [self._message(reply, call) for call in reply.tool_calls if call["id"] not in results]
                unreadable = [call for call in reply.invalid_tool_calls if call["id"] and call["id"] not in results]
                valid += [tool_message(reply, call, UNREADABLE) for call in unreadable]
            reply, results = message if isinstance(message, AIMessage) else None, {}
            valid.append(message)
        return valid[:-1]

    async def kept(self, message: ToolMessage) -> Any:
        """All that a tool returned before a stop, given the message left for it. `None` if it hadn't finished."""
        return _kept(await self._saver.aget_tuple(self._config) if self._saver else None, message)

    def kept_sync(self, message: ToolMessage) -> Any:
        return _kept(self._saver.get_tuple(self._config) if self._saver else None, message)

    def _result(self, call: ToolCall) -> Result:
        if call["id"] in self.outputs:
            return Result(self.outputs[call["id"]])
        result = self.calls.result(call["id"])
        # An earlier run may have started it.
        return NO_RECORD if result is NEVER_STARTED and call["id"] not in self._asked else result

    def _message(self, reply: AIMessage, call: ToolCall) -> ToolMessage:
        return tool_message(reply, call, self._result(call))

    @property
    def _finished(self) -> bool:
        return self._control.stop_reason == "finish"

    async def _mend(self) -> None:
        if (self.unanswered or not self._finished) and (saved := await self._saver.aget_tuple(self._config)):
            for task, writes in self._writes(saved).items():
                await self._saver.aput_writes(saved.config, writes, task)

    def _mend_sync(self) -> None:
        if (self.unanswered or not self._finished) and (saved := self._saver.get_tuple(self._config)):
            for task, writes in self._writes(saved).items():
                self._saver.put_writes(saved.config, writes, task)

    def _writes(self, saved: CheckpointTuple) -> dict[str, list[tuple[str, Any]]]:
        """By the id of their task."""
        checkpoint_id, messages = self.state_at
        tools_began = checkpoint_id == saved.checkpoint["id"]
        reply, after = last_reply(messages if tools_began else messages_of(saved.checkpoint["channel_values"]))
        if reply is None or not all(isinstance(message, ToolMessage) for message in after):
            return {}
        told = {each.tool_call_id: each for each in after}
        writes: dict[str, list[tuple[str, Any]]] = {}
        results = []
        for call in reply.tool_calls:
            result, before = self._result(call), told.get(call["id"])
            if before is not None and (result is NO_RECORD or before.status == "success" or not tools_began):
                continue  # This run has no news of it.
            if self._finished and (call["id"] in self.waiting or result is NO_RECORD or result is NEVER_STARTED):
                continue  # The graph waits at an interrupt.
            results.append(message := tool_message(reply, call, result))
            if not result.is_error:  # The rest of a command is for the graph to apply, if it is resumed.
                commands = any(isinstance(each, Command) for each in parts(result.value))
                writes[_keeper(message)] = [("agentfsm", result.value if commands else message)]
        # Writes are stored by their position, and none is overwritten.
        earlier = [(channel, value) for task, channel, value in saved.pending_writes or () if task == _NO_TASK]
        return {**writes, _NO_TASK: [*earlier, ("messages", results)]} if results else {}


def _keeper(message: ToolMessage) -> str:
    """The id of no real task, so LangGraph leaves what is stored under it alone."""
    return str(uuid5(NAMESPACE_OID, message.tool_call_id))


def _kept(saved: CheckpointTuple | None, message: ToolMessage) -> Any:
    writes = (saved and saved.pending_writes) or ()
    shown = message if message.status == "success" else None  # `update_state` moves on to a new checkpoint.
    return next((value for task, _, value in writes if task == _keeper(message)), shown)
