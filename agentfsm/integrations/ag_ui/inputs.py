"""What a client sends: read with care, and mended where a stop has left a hole in it."""

import json
from collections.abc import Callable
from typing import Any

from ag_ui import core as ui
from pydantic import BaseModel, Field, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from agentfsm import Question
from agentfsm.integrations.ag_ui import events

BODY_LIMIT = 32 * 2**20
_ID_LIMIT = 200


class StopInput(BaseModel):
    thread_id: str = Field(alias="threadId")
    run_id: str | None = Field(alias="runId", default=None)


async def read[Input: (ui.RunAgentInput, StopInput)](request: Request, shape: type[Input]) -> Input:
    # Another site's page can post a form with the user's cookies, but not JSON.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send JSON, with the header Content-Type: application/json.")
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > BODY_LIMIT:
                raise HTTPException(413, f"The body is larger than {BODY_LIMIT // 2**20} MiB.")
        given = shape.model_validate(json.loads(body))
    except ValidationError as error:
        first = error.errors()[0]
        raise HTTPException(422, f"{'.'.join(map(str, first['loc'])) or 'The body'}: {first['msg']}.") from None
    except ValueError, RecursionError, ClientDisconnect:
        raise HTTPException(400, "The body is not JSON.") from None
    for name, id in (("threadId", given.thread_id), ("runId", given.run_id)):
        if id is not None and not (0 < len(id) <= _ID_LIMIT and id.isprintable()):
            raise HTTPException(422, f"{name} must have from 1 to {_ID_LIMIT} printable characters.")
    return given


Reply = ui.ResumeEntry | ui.ToolMessage


def replies(given: ui.RunAgentInput) -> dict[str, Reply]:
    """What the client says to questions, by their ids: its resume entries, and the last results of its own making."""
    found: dict[str, Reply] = {}
    for message in given.messages:
        if isinstance(message, ui.UserMessage):
            found.clear()
        elif isinstance(message, ui.ToolMessage) and message.id != events.wire_id("result", message.tool_call_id):
            found[message.tool_call_id] = message
    return found | {entry.interrupt_id: entry for entry in given.resume or ()}


def is_abandoned(reply: Reply) -> bool:
    return isinstance(reply, ui.ResumeEntry) and reply.status == "cancelled"


def answer_for(question: Question, reply: Reply) -> Any:
    if isinstance(reply, ui.ToolMessage) and events.is_client_tool(question):
        return reply.content if reply.error is None else f"This call failed: {reply.error}"
    if isinstance(reply, ui.ToolMessage):
        raise HTTPException(422, f"Answer {question.name} with an entry in resume.")
    if not question.approval:
        return None if is_abandoned(reply) else reply.payload
    if is_abandoned(reply):
        return False
    # Anything more, such as edited arguments, would be ignored while the client believed otherwise.
    match reply.payload:
        case {"approved": bool(approved), **rest} if not rest:
            return approved
    raise HTTPException(422, f'Answer the approval of {question.name} with the payload {{"approved": true}} or false.')


def mend(given: ui.RunAgentInput, result_for: Callable[[str], str]) -> list[ui.ToolCallResultEvent]:
    """Gives each tool call that lacks a result its true one, and returns the events that tell the client."""
    answered = {message.tool_call_id for message in given.messages if isinstance(message, ui.ToolMessage)}
    messages: list[ui.Message] = []
    told: list[ui.ToolCallResultEvent] = []
    for message in given.messages:
        messages.append(message)
        for call in getattr(message, "tool_calls", None) or ():
            if call.id not in answered:
                told.append(event := events.tool_result(call.id, result_for(call.id)))
                messages.append(ui.ToolMessage(id=event.message_id, tool_call_id=call.id, content=event.content))
    given.messages = messages
    return told
