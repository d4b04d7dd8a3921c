"""Adds to a thread's latest checkpoint without moving the graph on, so that it can still be resumed."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple
from uuid import NAMESPACE_OID, uuid5

from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.types import Command

from agentfsm.integrations.langchain.messages import parts
from agentfsm.integrations.langchain.private import CHECKPOINTER, NO_TASK


class Addition(NamedTuple):
    message: BaseMessage
    output: Any = None
    """All that its tool has returned, if that has finished. It keeps the tool from running again on a resume."""


Additions = Callable[[CheckpointTuple], list[Addition]]


class Checkpoints:
    """Those of one graph in one thread."""

    def __init__(self, saver: BaseCheckpointSaver[Any], thread_id: Any, graph: str) -> None:
        self.key: Hashable = id(saver), thread_id, graph
        self._saver = saver
        self._config: RunnableConfig = {"configurable": {"thread_id": thread_id, "checkpoint_ns": graph}}

    @classmethod
    def of(cls, config: RunnableConfig | None) -> Checkpoints | None:
        """For the graph of the node that has this config, if it has a saver."""
        where = (config or {}).get("configurable", {})
        if not isinstance(saver := where.get(CHECKPOINTER), BaseCheckpointSaver):
            return None
        return cls(saver, where["thread_id"], where["checkpoint_ns"].rpartition("|")[0])

    async def add(self, additions: Additions) -> None:
        if saved := await self._saver.aget_tuple(self._config):
            for task, writes in _writes(saved, additions(saved)):
                await self._saver.aput_writes(saved.config, writes, task)

    def add_sync(self, additions: Additions) -> None:
        if saved := self._saver.get_tuple(self._config):
            for task, writes in _writes(saved, additions(saved)):
                self._saver.put_writes(saved.config, writes, task)

    async def output_for(self, message: ToolMessage) -> Any:
        """The output that was added with this message, if there was one."""
        return _output_for(message, await self._saver.aget_tuple(self._config))

    def output_for_sync(self, message: ToolMessage) -> Any:
        return _output_for(message, self._saver.get_tuple(self._config))


def _writes(saved: CheckpointTuple, additions: list[Addition]) -> Iterable[tuple[str, list[tuple[str, Any]]]]:
    for message, output in additions:
        if isinstance(message, ToolMessage) and output is not None:
            # The rest of a command is for the graph to apply, if it is resumed.
            has_commands = any(isinstance(each, Command) for each in parts(output))
            yield _keeper(message), [("agentfsm", output if has_commands else message)]
    if additions:
        # Writes are stored by their position, and none is overwritten.
        earlier = [(channel, value) for task, channel, value in saved.pending_writes or () if task == NO_TASK]
        yield NO_TASK, [*earlier, ("messages", [addition.message for addition in additions])]


def _output_for(message: ToolMessage, saved: CheckpointTuple | None) -> Any:
    writes = (saved and saved.pending_writes) or ()
    return next((value for task, _, value in writes if task == _keeper(message)), None)


def _keeper(message: ToolMessage) -> str:
    """The id of no real task, so LangGraph leaves what is stored under it alone."""
    return str(uuid5(NAMESPACE_OID, message.tool_call_id))
