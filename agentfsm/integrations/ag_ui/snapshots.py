"""A thread as it stands: its transcripts folded into messages, with what the ledger now says of their writes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ag_ui import core as ui

from agentfsm import EffectStatus
from agentfsm.integrations.ag_ui import events
from agentfsm.integrations.ag_ui.transcript import Transcript
from agentfsm.store import operations
from agentfsm.store.protocol import Transaction

Data = dict[str, Any]


class Thread:
    """The transcripts are read as it is made, and the ledger afterwards, so the ledger's word is never the older."""

    def __init__(self, conversation: str, transcripts: Iterable[Transcript]) -> None:
        self._conversation = conversation
        self._calls: list[Data] = []
        self._runs = [self._run(transcript) for transcript in transcripts]

    def _run(self, transcript: Transcript) -> Data:
        with transcript.lock:
            told, outcome = transcript.told, transcript.run.outcome
            calls = {call_id: _call(transcript, call_id) for call_id in transcript.calls}
            interrupts = events.interrupts(transcript.questions())
        self._calls += calls.values()
        return {
            "runId": transcript.request_id,
            "messages": [message.model_dump(by_alias=True) for message in [*transcript.opening, *_messages(told)]],
            "calls": calls,
            "interrupts": [interrupt.model_dump(by_alias=True) for interrupt in interrupts],
            "states": [event.value for event in told if isinstance(event, ui.CustomEvent)],
            "summary": None if outcome is None else events.summary(outcome),
        }

    def with_ledger(self, tx: Transaction) -> Data:
        last_senders = {call["key"]: call for call in self._calls}
        for call in self._calls:
            if call["effect"] is not EffectStatus.UNCERTAIN:
                continue
            if last_senders[call["key"]] is not call:  # A key is used again only once its write has been ruled out.
                call["effect"] = EffectStatus.NOT_APPLIED
            else:
                effect = tx.effect(call["key"])
                call["effect"] = None if effect is None else effect.status
        doubts = (effect for effect in operations.awaiting_review(tx) if effect.conversation == self._conversation)
        return {"runs": self._runs, "uncertain": [events.doubt(effect) for effect in doubts]}


def _call(transcript: Transcript, call_id: str) -> Data:
    step = transcript.calls[call_id]
    record = step.record()
    return {
        "status": "replayed" if record.replayed else record.status,
        "asked": step in transcript.asked.values(),
        "error": None if record.error is None else type(record.error).__name__,
        "effect": record.effect_status,
        "key": None if record.replayed or record.effect_status is EffectStatus.NOT_STARTED else record.idempotency_key,
    }


def _messages(told: Iterable[ui.BaseEvent]) -> list[ui.Message]:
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
