"""What a request does: start a run, answer one, read one again, stop one, or read a whole thread."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Literal, TypeVar, Unpack, get_args
from urllib.parse import quote

from ag_ui import core as ui
from anyio import to_thread
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from agentfsm import ConversationBusy, Run, RunExists, Store, StoreError, Supervisor, SupervisorClosed, current_step
from agentfsm.extension import Conflict, Limits, checked_store, checked_text, digest
from agentfsm.integrations.ag_ui import events, inputs, snapshots
from agentfsm.integrations.ag_ui.response import EventStream, follow, only
from agentfsm.integrations.ag_ui.transcript import Part, Transcript
from agentfsm.integrations.core import MAY_HAVE_HAPPENED
from agentfsm.store.protocol import Transaction

T = TypeVar("T")
Disconnect = Literal["cancel", "detach"]


class Endpoint:
    """Runs `agent(input, *args)` for each request, where `input` is AG-UI's `RunAgentInput`.

    The client's ids count only within the `owner` that the application gives, so they reach nobody else's runs.
    """

    def __init__(
        self,
        runs: Supervisor,
        agent: Callable[..., Any],
        /,
        *,
        on_disconnect: Disconnect = "cancel",
        on_conflict: Conflict = "supersede",
        store: Store | None = None,
        **limits: Unpack[Limits],
    ) -> None:
        if not isinstance(runs, Supervisor) or not callable(agent):
            raise TypeError("Give Endpoint a supervisor and the agent, as in Endpoint(fsm.Supervisor(), agent).")
        for name, value, kind in (("on_disconnect", on_disconnect, Disconnect), ("on_conflict", on_conflict, Conflict)):
            if value not in get_args(kind):
                raise ValueError(f"{name} must be one of {get_args(kind)}, not {value!r}.")
        self._runs, self._agent, self._on_disconnect, self._on_conflict = runs, agent, on_disconnect, on_conflict
        self._store = checked_store(store)
        self._new_run = partial(Run, store=store, **limits)
        self._new_run()  # A bad limit is refused here, and not at the first request.
        self._by_conversation: dict[str, list[Transcript]] = {}
        self._kept: deque[tuple[str, Transcript]] = deque()

    @staticmethod
    def conversation(owner: str, thread_id: str) -> str:
        """The `conversation` of the runs, and of the effects, of an owner's thread."""
        return f"{quote(checked_text('owner', owner), safe='@')}/{thread_id}"

    async def respond(self, request: Request, /, *args: Any, owner: str) -> Response:
        """Starts a run, or answers the one that waits, and streams it. A `runId` that is known is streamed again."""
        given = await inputs.read(request, ui.RunAgentInput)
        conversation = self.conversation(owner, given.thread_id)
        # This is asked first, because starting a run supersedes the thread's live one.
        stored = await self._read(lambda tx: tx.run(_run_id(conversation, given.run_id)))
        transcript = self._find(conversation, given.run_id)
        if transcript is None and stored is not None:
            return EventStream(given, only(events.repeated()))
        if transcript is None:
            replies = inputs.replies(given)
            transcript = next((t for t in self._of(conversation) if replies.keys() & t.asked.keys()), None)
            if not replies or _has_new_message(given, transcript):
                transcript = self._start(conversation, given, args)
            elif transcript is None:
                return EventStream(given, only(events.finished(ui.RunFinishedCancelledOutcome())))
            else:
                _answer(transcript, given.run_id, replies)
        part = transcript.parts[given.run_id]
        part.readers += 1
        return EventStream(given, follow(transcript, part, self._runs), partial(self._left, transcript, part))

    async def stop(self, request: Request, /, *, owner: str) -> Response:
        """Cancels the runs of the body's `threadId`, or only its `runId`, and replies with how they ended."""
        given = await inputs.read(request, inputs.StopInput)
        conversation = self.conversation(owner, given.thread_id)
        if given.run_id is None:
            runs = self._runs.cancel(conversation=conversation, cause=events.STOP)
        elif transcript := self._find(conversation, given.run_id):
            runs = [transcript.run]
            transcript.run.cancel(events.STOP)
        else:
            raise HTTPException(404, "This thread has no such run.")
        return JSONResponse([events.summary(await run.wait()) for run in runs])

    async def thread(self, thread_id: str, /, *, owner: str) -> dict[str, Any]:
        """All that this process knows of a thread now, as JSON data. A page can be drawn from it alone."""
        conversation = self.conversation(owner, thread_id)
        transcripts = self._of(conversation)[::-1]
        for transcript in transcripts:
            await transcript.finish(self._runs)
        return await self._read(snapshots.Thread(conversation, transcripts).with_ledger)

    async def _read(self, look: Callable[[Transaction], T]) -> T:
        def read() -> T:
            with self._store.transaction(write=False) as tx:
                return look(tx)

        try:
            return await to_thread.run_sync(read) if self._store.lanes else read()
        except StoreError as error:
            raise HTTPException(503, "The server can't reach its store. Try again.") from error

    def _start(self, conversation: str, given: ui.RunAgentInput, args: tuple[Any, ...]) -> Transcript:
        run = self._new_run(id=_run_id(conversation, given.run_id), conversation=conversation)
        # Missing tool results are filled in when this run starts, since only then has the previous run ended.
        transcript = Transcript(run, given, partial(inputs.mend, given, partial(self._result, conversation)))
        run.observe(transcript)
        try:
            self._runs.start(run, self._agent, given, *args, on_conflict=self._on_conflict)
        except (ConversationBusy, RunExists):
            raise HTTPException(409, "This thread has a run already. Wait for it, or stop it.") from None
        except SupervisorClosed:
            raise HTTPException(503, "The server is shutting down.") from None
        self._keep(conversation, transcript)
        return transcript

    def _left(self, transcript: Transcript, part: Part) -> None:
        part.readers -= 1
        if part.ending is None and not part.readers and self._on_disconnect == "cancel":
            transcript.run.cancel(events.DISCONNECT, resumable=True)

    # Transcripts, which are kept as long as the supervisor remembers their runs

    def _of(self, conversation: str) -> list[Transcript]:
        """The newest first."""
        return self._by_conversation.get(conversation, [])[::-1]

    def _find(self, conversation: str, run_id: str) -> Transcript | None:
        return next((transcript for transcript in self._of(conversation) if run_id in transcript.parts), None)

    def _result(self, conversation: str, call_id: str) -> str:
        results = (transcript.results.get(call_id) for transcript in self._of(conversation))
        return next((result for result in results if result is not None), MAY_HAVE_HAPPENED.text)

    def _keep(self, conversation: str, transcript: Transcript) -> None:
        self._by_conversation.setdefault(conversation, []).append(transcript)
        self._kept.append((conversation, transcript))
        for _ in range(2):  # Two are checked for each one added, so transcripts of forgotten runs can't pile up.
            conversation, transcript = entry = self._kept.popleft()
            if self._runs.get(transcript.run.id) is transcript.run:
                self._kept.append(entry)
                continue
            self._by_conversation[conversation].remove(transcript)
            if not self._by_conversation[conversation]:
                del self._by_conversation[conversation]


def _run_id(conversation: str, request_id: str) -> str:
    """The same in every process, so that the store knows a request that is delivered again."""
    return digest(conversation, request_id)


def _has_new_message(given: ui.RunAgentInput, asking: Transcript | None) -> bool:
    if not given.messages or not isinstance(last := given.messages[-1], ui.UserMessage):
        return False
    if asking is None:
        return all(map(inputs.is_abandoned, given.resume or ()))
    return last.id not in asking.message_ids


def _answer(transcript: Transcript, run_id: str, replies: dict[str, inputs.Reply]) -> None:
    """An answer only ever wakes a step that still waits. A late one is shown how the run went on."""
    with transcript.lock:
        asked = [(step, replies[id]) for id, (step, _) in transcript.questions().items() if id in replies]
        for step, value in [(step, inputs.answer_for(step, reply)) for step, reply in asked]:
            transcript.run.answer(step.id, value)
        transcript.parts[run_id] = transcript.part


def client_tool(name: str) -> Callable[..., Awaitable[Any]]:
    """A tool that the client executes. Make it a step like any other: it returns the content of the client's result."""

    async def tool(**arguments: Any) -> Any:
        return await current_step().wait_for_answer()

    tool.__name__ = tool.__qualname__ = checked_text("name", name)
    return tool
