"""A thread as it stands: its transcripts folded into messages, with what the store now says of it."""

from collections.abc import Iterable
from typing import Any

from ag_ui import core as ui

from agentfsm import EffectStatus, Outcome, QuestionStatus
from agentfsm.extension import Transaction, operations
from agentfsm.integrations.ag_ui import events
from agentfsm.integrations.ag_ui.transcript import Transcript

Data = dict[str, Any]


class Thread:
    """The transcripts are read as it is made, and the store afterwards, so the store's word is never the older."""

    def __init__(self, conversation: str, transcripts: Iterable[Transcript]) -> None:
        self._conversation = conversation
        self._runs: dict[str, _Run] = {}
        for transcript in transcripts:
            self._runs.setdefault(transcript.run.id, _Run(transcript)).add(transcript)

    def with_store(self, tx: Transaction) -> Data:
        runs, questions = [run.with_store(tx) for run in self._runs.values()], tx.open_questions(self._conversation)
        self._update_effects(tx, [call for run in runs for call in run["calls"].values()])
        doubts = (effect for effect in operations.awaiting_review(tx) if effect.conversation == self._conversation)
        interrupts = (events.interrupt(each, each.call_id) for each in questions if not events.is_client_tool(each))
        return {
            "runs": runs,
            "uncertain": [events.doubt(effect) for effect in doubts],
            "questions": [interrupt.model_dump(by_alias=True) for interrupt in interrupts],
        }

    def _update_effects(self, tx: Transaction, calls: list[Data]) -> None:
        last_senders = {call["key"]: call for call in calls}
        for call in calls:
            if call["effect"] is not EffectStatus.UNCERTAIN:
                continue
            if last_senders[call["key"]] is not call:  # A key is used again only once its write has been ruled out.
                call["effect"] = EffectStatus.NOT_APPLIED
            else:
                effect = tx.effect(call["key"])
                call["effect"] = None if effect is None else effect.status


class _Run:
    """The transcripts of one run's attempts. The last one says where it stands."""

    def __init__(self, first: Transcript) -> None:
        self._first = first
        self._told: list[ui.BaseEvent] = []
        self._calls: Data = {}
        self._outcome: Outcome | None = None
        self._asked: list[events.Asked] = []
        self._results: dict[str, str] = {}

    def add(self, transcript: Transcript) -> None:
        with transcript.lock:
            self._told += transcript.told
            self._calls.update({call_id: _call(transcript, call_id) for call_id in transcript.calls})
            self._outcome, self._asked = transcript.run.outcome, transcript.waiting() or transcript.left_open
            self._results = transcript.results.copy()

    def with_store(self, tx: Transaction) -> Data:
        decided = tx.decided_questions([asked.question.id for asked in self._asked]) if self._outcome else []
        statuses = {question.id: question.status for question in decided}
        closed = [asked.call_id for asked in self._asked if statuses.get(asked.question.id) is QuestionStatus.CLOSED]
        told = [*self._told, *(events.tool_result(call_id, self._results[call_id]) for call_id in closed)]
        interrupts = [asked.interrupt for asked in self._asked if asked.question.id not in statuses]
        return {
            "runId": self._first.request.run_id,
            "messages": [message.model_dump(by_alias=True) for message in [*self._first.opening, *messages_of(told)]],
            "calls": self._calls,
            "interrupts": [interrupt.model_dump(by_alias=True) for interrupt in filter(None, interrupts)],
            "states": [event.value for event in told if isinstance(event, ui.CustomEvent)],
            "summary": None if self._outcome is None else events.summary(self._outcome),
        }


def _call(transcript: Transcript, call_id: str) -> Data:
    step = transcript.calls[call_id]
    record = step.record()
    return {
        "status": "replayed" if record.replayed else record.status,
        "asked": step.last_question is not None,
        "error": None if record.error is None else type(record.error).__name__,
        "effect": record.effect_status,
        "key": None if record.replayed or record.effect_status is EffectStatus.NOT_STARTED else record.idempotency_key,
    }


def messages_of(told: Iterable[ui.BaseEvent]) -> list[ui.Message]:
    """What a client would have made of these events. Each result follows the message that has its call."""
    said: dict[str, ui.AssistantMessage] = {}
    calls: dict[str, ui.ToolCall] = {}
    results: dict[str, ui.ToolMessage] = {}

    def assistant(id: str) -> ui.AssistantMessage:
        return said.get(id) or said.setdefault(id, ui.AssistantMessage(id=id, content=""))

    for event in told:
        match event:
            case ui.TextMessageContentEvent(message_id=id, delta=delta):
                assistant(id).content = f"{assistant(id).content}{delta}"
            case ui.TextMessageEndEvent(message_id=id, metadata=metadata):
                assistant(id).metadata = metadata
            case ui.ToolCallStartEvent(tool_call_id=id, tool_call_name=name, parent_message_id=str(parent)):
                calls[id] = ui.ToolCall(id=id, function=ui.FunctionCall(name=name, arguments=""))
                assistant(parent).tool_calls = [*(assistant(parent).tool_calls or ()), calls[id]]
            case ui.ToolCallArgsEvent(tool_call_id=id, delta=delta):
                calls[id].function.arguments += delta
            case ui.ToolCallResultEvent(tool_call_id=id, message_id=message_id, content=content):
                results[id] = ui.ToolMessage(id=message_id, tool_call_id=id, content=content)
    messages: list[ui.Message] = []
    for message in said.values():
        messages += [message, *(results[call.id] for call in message.tool_calls or () if call.id in results)]
    return messages
