"""Keeps the history of a LangGraph thread true. A graph that is stopped leaves its last tool calls unanswered.

The checkpoint is mended as the graph's call ends, while its saver is sure to be open.
"""

from asyncio import Event
from collections.abc import Iterator, Sequence
from typing import Any
from uuid import uuid4

from langchain.agents.middleware.model_call_limit import ModelCallLimitExceededError
from langchain.agents.middleware.tool_call_limit import ToolCallLimitExceededError
from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.errors import GraphDrained, GraphInterrupt, GraphRecursionError, ParentCommand

from agentfsm.integrations.core import MAY_HAVE_HAPPENED, NEVER_STARTED, Invocation, Policy, Result
from agentfsm.integrations.langchain.checkpoints import Addition, Checkpoints
from agentfsm.integrations.langchain.messages import answers, last_reply, message_in, messages_of, tool_message

NO_RECORD = Result("There is no record of what became of this call. It may have happened.", True)
UNREADABLE = Result("This call was not made, because its arguments are not valid JSON.", True)

_TRIGGERS = {
    GraphRecursionError: "max_turns",
    ModelCallLimitExceededError: "max_turns",
    ToolCallLimitExceededError: "budget",
    GraphDrained: "cancel",
}
_ORDINARY_ENDS = (StopIteration, StopAsyncIteration, GeneratorExit, GraphInterrupt, ParentCommand)


class Thread(Invocation):
    """What one call of a graph knows of its messages. `config` is that of one of its nodes."""

    def __init__(self, policy: Policy, config: RunnableConfig | None, *, appends: bool) -> None:
        """`appends` says that the graph's state has `messages`, with a reducer."""
        super().__init__(policy, lambda error: _TRIGGERS.get(type(error)))
        self._appends = appends
        self._checkpoints = Checkpoints.of(config)
        if self._checkpoints is not None:
            self.claim(self._checkpoints.key)
        self._messages: Sequence[Any] = ()
        """The latest that a model or a tool was given, with the model's reply."""
        self._state_at: tuple[str, Sequence[Any]] = ("", ())
        """A checkpoint's id, and the messages that its tools were given."""
        self._asked: set[str | None] = set()
        self._replies: dict[str | None, object] = {}
        self._outputs: dict[str | None, Any] = {}
        """What has come through all the middleware."""
        self._raised: dict[str | None, bool] = {}
        """For each call that has raised, whether it waits at an interrupt. Its siblings' results may be unsaved."""
        self._served: dict[str, list[Event]] = {}
        self._end: BaseException | None = None
        self._mended_at: str | None = None
        self._doubts: set[str | None] = set()
        """The calls that the mended checkpoint says may have happened."""

    # What the guard tells it

    def asking(self, messages: Sequence[Any]) -> None:
        self._messages = messages

    def replied(self, reply: AIMessage) -> None:
        self._messages = [*self._messages, reply]
        for call in reply.tool_calls:
            self._asked.add(call["id"])
            self.forget(call["id"])
            self._outputs.pop(call["id"], None)

    def serving(self, call: ToolCall, messages: Sequence[Any], checkpoint_id: str) -> None:
        self._messages, self._state_at = messages, (checkpoint_id, messages)
        self._raised.pop(call["id"], None)
        self._outputs.pop(call["id"], None)

    def raised(self, call: ToolCall, error: Exception) -> None:
        self._raised[call["id"]] = isinstance(error, GraphInterrupt)

    def answered_with(self, call: ToolCall, output: Any) -> None:
        if message_in(output, call) is not None:
            self._outputs[call["id"]] = output

    def token_of(self, reply: AIMessage | None) -> object:
        """One object for the calls of a reply, whose tasks may each have a copy of it."""
        return self._replies.setdefault(reply.id, object()) if reply is not None and reply.id else reply

    def ends_in_task(self, task: str) -> list[Event]:
        """The ends of the tool calls of one task of the graph."""
        return self._served.setdefault(task, [])

    # What it tells the guard

    def answered(self, messages: Sequence[Any]) -> list[Any]:
        """One result for each call, even if the checkpoint couldn't be mended, as after a crash."""
        valid: list[Any] = []
        reply, results = None, dict[str | None, Any]()
        for message in (*messages, None):
            if reply is not None and (call_id := answers(message)) is not None:
                results[call_id] = message
                continue
            if reply is not None:
                valid += results.values()
                missing = [call for call in reply.tool_calls if call["id"] not in results]
                valid += [tool_message(reply, call, self._result(call)) for call in missing]
                unreadable = [call for call in reply.invalid_tool_calls if call["id"] and call["id"] not in results]
                valid += [tool_message(reply, call, UNREADABLE) for call in unreadable]
            reply, results = message if isinstance(message, AIMessage) else None, {}
            valid.append(message)
        return valid[:-1]

    async def kept(self, message: ToolMessage) -> Any:
        """All that a tool returned before a stop, given the message left for it. `None` if it hadn't finished."""
        return (self._checkpoints and await self._checkpoints.output_for(message)) or _if_success(message)

    def kept_sync(self, message: ToolMessage) -> Any:
        return (self._checkpoints and self._checkpoints.output_for_sync(message)) or _if_success(message)

    def _result(self, call: ToolCall) -> Result:
        if call["id"] in self._outputs:
            return Result(self._outputs[call["id"]])
        result = self.result(call["id"])
        # An earlier call of the graph may have started it.
        return NO_RECORD if result is NEVER_STARTED and call["id"] not in self._asked else result

    # Mending

    async def end(self, how: BaseException) -> None:
        """`how` is what the graph's stream has ended with."""
        if self._take_end(how):
            await self.settle()
            await self._mend()

    def end_sync(self, how: BaseException) -> None:
        if self._take_end(how):
            self._mend_sync()

    async def dispose(self) -> None:
        if self._has_news():
            await self._mend()

    def dispose_sync(self) -> None:
        if self._has_news():
            self._mend_sync()

    def _take_end(self, how: BaseException) -> bool:
        """Whether there is anything to mend."""
        if self._end is not None:
            return False
        self._end = how
        if self._is_cut_short:
            self.fail()
        return self._is_cut_short or bool(self._raised)

    @property
    def _is_cut_short(self) -> bool:
        return self.is_stopping or not isinstance(self._end or GeneratorExit(), _ORDINARY_ENDS)

    def _has_news(self) -> bool:
        """For the end of the run: the graph would not unwind, its reader has left it, or a write has answered late."""
        if self._mended_at is not None:
            return any(self.result(id) is not MAY_HAVE_HAPPENED for id in self._doubts)
        is_whole = isinstance(self._end, StopIteration | StopAsyncIteration)
        return not is_whole and (self._is_cut_short or bool(self._raised))

    async def _mend(self) -> None:
        self._tell_the_outcome()
        if self._checkpoints is not None and self.holds(self._checkpoints.key):
            await self._checkpoints.add(self._additions)

    def _mend_sync(self) -> None:
        self._tell_the_outcome()
        if self._checkpoints is not None and self.holds(self._checkpoints.key):
            self._checkpoints.add_sync(self._additions)

    def _tell_the_outcome(self) -> None:
        if self._is_cut_short:
            self.keep_history([*self.answered(self._messages), *self._cut_off_reply()])

    def _cut_off_reply(self) -> list[AIMessage]:
        return [AIMessage(text, id=str(uuid4()))] if (text := self.cut_off_text()) else []

    def _additions(self, saved: CheckpointTuple) -> list[Addition]:
        mended_at, self._mended_at = self._mended_at, saved.checkpoint["id"]
        if mended_at is None:
            return [*self._results(saved), *map(Addition, self._cut_off_reply() if self._appends else ())]
        late = {id for id in self._doubts if self.result(id) is not MAY_HAVE_HAPPENED}
        return [each for each in self._results(saved) if mended_at == self._mended_at and answers(each.message) in late]

    def _results(self, saved: CheckpointTuple) -> Iterator[Addition]:
        """Those that the checkpoint lacks."""
        checkpoint_id, messages = self._state_at
        tools_began = checkpoint_id == saved.checkpoint["id"]
        reply, after = last_reply(messages if tools_began else messages_of(saved.checkpoint["channel_values"]))
        if reply is None or not all(isinstance(message, ToolMessage) for message in after):
            return
        told = {each.tool_call_id: each for each in after}
        for call in reply.tool_calls:
            result, before = self._result(call), told.get(call["id"])
            if before is not None and (result is NO_RECORD or before.status == "success" or not tools_began):
                continue  # This call of the graph has no news of it.
            is_open = self._raised.get(call["id"]) or result is NO_RECORD or result is NEVER_STARTED
            if is_open and not self._is_cut_short:
                continue  # The graph waits at an interrupt.
            if result is MAY_HAVE_HAPPENED:
                self._doubts.add(call["id"])
            message = tool_message(reply, call, result)
            yield Addition(message, None if result.is_error else result.value)


def _if_success(message: ToolMessage) -> ToolMessage | None:
    """For when `update_state` has moved on to a new checkpoint."""
    return message if message.status == "success" else None
