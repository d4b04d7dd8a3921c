"""One part of a transcript as server-sent events. A slow client delays nothing but itself."""

from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

import anyio
from ag_ui import core as ui
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from agentfsm import Supervisor
from agentfsm.extension import async_backend
from agentfsm.integrations.ag_ui import events
from agentfsm.integrations.ag_ui.transcript import Part, Transcript

_QUIET = 0.05
"""Seconds to wait for further questions, so that the calls of one turn are asked about together."""
_KEEP_ALIVE = 15


class EventStream(StreamingResponse):
    def __init__(self, given: ui.RunAgentInput, batches: Batches, on_leave: Callable[[], None] = lambda: None) -> None:
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        super().__init__(_encoded(given, batches), headers=headers, media_type="text/event-stream")
        self._on_leave = on_leave

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Starlette notices a disconnect only at the next send on some servers, and a hung model sends nothing."""
        try:
            async with anyio.create_task_group() as group:

                async def listen() -> None:
                    await self.listen_for_disconnect(receive)
                    group.cancel_scope.cancel()

                group.start_soon(listen)
                with suppress(OSError):
                    await self.stream_response(send)
                group.cancel_scope.cancel()
        finally:
            self._on_leave()
        if self.background is not None:
            await self.background()


Batches = AsyncIterator[list[ui.BaseEvent]]


async def _encoded(given: ui.RunAgentInput, batches: Batches) -> AsyncIterator[str]:
    ids: dict[str, Any] = {"thread_id": given.thread_id, "run_id": given.run_id}
    has_result = {message.tool_call_id for message in given.messages if isinstance(message, ui.ToolMessage)}
    yield events.encode(ui.RunStartedEvent(**ids, protocol_version=ui.PROTOCOL_VERSION))
    async for batch in batches:
        new = (e for e in batch if not (isinstance(e, ui.ToolCallResultEvent) and e.tool_call_id in has_result))
        named = (e.model_copy(update=ids) if isinstance(e, ui.RunFinishedEvent) else e for e in new)
        yield "".join(map(events.encode, named)) or ": keep-alive\n\n"


async def follow(transcript: Transcript, part: Part, runs: Supervisor) -> Batches:
    position = 0
    while True:
        with transcript.lock:
            batch, ending, changed = part.told[position:], part.ending, transcript.changed
            asking, ended = bool(transcript.waiting()), transcript.run.outcome is not None
        position += len(batch)
        if ending is not None:
            yield [*batch, ending]
            return
        if batch:
            yield batch
        elif ended:
            await transcript.finish(runs)
        else:
            if asking:
                with anyio.move_on_after(_QUIET):
                    await async_backend().wait(changed)
                with transcript.lock:
                    if not changed.done:
                        transcript.pause()
            with anyio.move_on_after(_KEEP_ALIVE):
                await async_backend().wait(changed)
            if not changed.done:
                yield []


async def only(ending: events.Ending) -> Batches:
    yield [ending]
