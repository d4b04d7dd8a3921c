"""Keeps the messages of one call of an agent true: after a stop, each tool call in them has its result."""

from collections.abc import Iterator, Mapping

from pydantic_ai import exceptions, messages

from agentfsm.extension import json_converter, to_data
from agentfsm.integrations.core import CUT_OFF, MAY_HAVE_HAPPENED, Answered, Asked, Invocation, Offering, Policy, Result

# The rest of a `ToolReturn` is not the result: the history doesn't show it, and the model must not see its metadata.
json_converter().register_unstructure_hook(messages.ToolReturn, lambda result: to_data(result.return_value))


class Turns(Invocation):
    def __init__(self, policy: Policy) -> None:
        super().__init__(policy, _trigger)
        self._messages: list[messages.ModelMessage] = []
        self._tools: Mapping[str, bool] = {}
        self._noted: dict[str | None, Result | None] = {}

    def follow(self, history: list[messages.ModelMessage]) -> None:
        """`history` is the list that the agent adds to."""
        self._messages = history

    def has_tools(self, tools: Mapping[str, bool]) -> None:
        """Those of the next model call, each with whether it is a write."""
        self._tools = tools

    def offering(self) -> Offering:
        return Offering(self.policy, self._tools)

    def next_reply(self) -> None:
        super().next_reply()
        self._noted.clear()

    def note(self, id: str | None, result: Result | None) -> None:
        """What is true of a call whose steps don't tell it: one that has paused, or an output function."""
        self._noted[id] = result

    async def mend(self) -> None:
        """It may be called again, since a write that has run on may have a better result than before."""
        history = self._messages
        if (at := _last_reply_at(history)) is not None:
            self._mark_cut_off(history[at])
            self._answer_calls(history, at)
        self.keep_history(history or None)

    def _mark_cut_off(self, reply: messages.ModelMessage) -> None:
        texts = [part for part in reply.parts if isinstance(part, messages.TextPart)]
        if texts and reply.state == "interrupted" and self.cut_off_text() and not texts[-1].content.endswith(CUT_OFF):
            texts[-1].content += CUT_OFF

    def _answer_calls(self, history: list[messages.ModelMessage], at: int) -> None:
        reply, *after = history[at:]
        parts = (part for message in after for part in message.parts)
        given, missing = {part.tool_call_id: part for part in parts if isinstance(part, messages.ToolReturnPart)}, []
        for call in reply.parts:
            if isinstance(call, messages.ToolCallPart):
                if (part := given.get(call.tool_call_id)) is None:
                    missing.append(part := messages.ToolReturnPart(call.tool_name, None, call.tool_call_id))
                    _fill(part, self._noted.get(call.tool_call_id) or self.result(call.tool_call_id))
                elif part.content is MAY_HAVE_HAPPENED.value and self.has_begun(call.tool_call_id):
                    _fill(part, self.result(call.tool_call_id))
        if missing and after and isinstance(request := after[0], messages.ModelRequest):
            request.parts = [*missing, *request.parts]
        elif missing:
            history.append(messages.ModelRequest(missing, run_id=reply.run_id, conversation_id=reply.conversation_id))


def last_reply(history: list[messages.ModelMessage]) -> messages.ModelResponse | None:
    return next((message for message in reversed(history) if isinstance(message, messages.ModelResponse)), None)


def _last_reply_at(history: list[messages.ModelMessage]) -> int | None:
    return max((at for at, message in enumerate(history) if isinstance(message, messages.ModelResponse)), default=None)


def exchanges(history: list[messages.ModelMessage]) -> Iterator[Asked | Answered]:
    for part in (part for message in history for part in message.parts):
        if isinstance(part, messages.ToolCallPart):
            yield Asked(part.tool_call_id, part.tool_name, part.args)
        elif isinstance(part, messages.ToolReturnPart):
            yield Answered(part.tool_call_id, part.content, part.outcome != "success")


def _fill(part: messages.ToolReturnPart, result: Result) -> None:
    part.content, part.outcome = result.value, "interrupted" if result.is_error else "success"
    if isinstance(result.value, messages.ToolReturn):
        part.content, part.metadata = result.value.return_value, result.value.metadata


def _trigger(error: BaseException) -> str | None:
    if isinstance(error, exceptions.UsageLimitExceeded):
        return "max_turns" if "request_limit" in error.message else "budget"
    if isinstance(error, exceptions.RunCancelled):
        return "deadline" if isinstance(error, exceptions.RunTimedOut) else "cancel"
    return None
