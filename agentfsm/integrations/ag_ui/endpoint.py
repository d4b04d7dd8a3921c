"""What a request does: start a run, answer one, read one again, stop one, or read a whole thread."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, Unpack, get_args
from urllib.parse import quote

from ag_ui import core as ui
from anyio import sleep, to_thread
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from agentfsm import (
    ConversationBusy,
    NotResumable,
    Question,
    Run,
    RunExists,
    Store,
    StoreError,
    Supervisor,
    SupervisorClosed,
    cancel,
    current_step,
)
from agentfsm.extension import (
    Conflict,
    Limits,
    RunControl,
    Transaction,
    async_backend,
    checked_store,
    checked_text,
    digest,
)
from agentfsm.integrations.ag_ui import answers, events, inputs, snapshots
from agentfsm.integrations.ag_ui.response import EventStream, follow, only
from agentfsm.integrations.ag_ui.threads import Threads
from agentfsm.integrations.ag_ui.transcript import Part, Transcript
from agentfsm.integrations.core import MAY_HAVE_HAPPENED, NEVER_STARTED

Disconnect = Literal["cancel", "detach"]
_NO_STORE = "The server can't reach its store. Try again."
Args = tuple[Any, ...]

_LOOK_FOR_ANSWERS = 0.5
"""Seconds between two looks at a paused run's questions."""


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
        self._limits = limits
        Run(store=store, **limits)  # A bad limit is refused here, and not at the first request.
        self._threads = Threads(runs)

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
        transcript = self._shown_to(conversation, given.run_id)
        if transcript is None and stored is not None:
            return EventStream(given, only(events.repeated()))
        transcript = transcript or await self._start_or_answer(conversation, given, args)
        if transcript is None:
            return EventStream(given, only(events.finished(ui.RunFinishedCancelledOutcome())))
        part = transcript.parts[given.run_id]
        part.readers += 1
        return EventStream(given, follow(transcript, part, self._runs), partial(self._left, transcript, part))

    async def stop(self, request: Request, /, *, owner: str) -> Response:
        """Cancels the runs of the body's `threadId`, or only its `runId`, and replies with how the live ones ended."""
        given = await inputs.read(request, inputs.StopInput)
        conversation = self.conversation(owner, given.thread_id)
        if given.run_id is None:
            runs = self._runs.cancel(conversation=conversation, cause=events.STOP)
        elif transcript := self._shown_to(conversation, given.run_id):
            runs = [self._runs.get(transcript.run.id) or transcript.run]
            runs[0].cancel(events.STOP)
        else:
            raise HTTPException(404, "This thread has no such run.")
        summaries = [events.summary(await run.wait()) for run in runs]
        asking = {question.run_id for question in await self._read(lambda tx: tx.open_questions(conversation))}
        for run_id in asking if given.run_id is None else asking & {runs[0].id}:
            await self._blocking(partial(cancel, run_id, store=self._store))
        return JSONResponse(summaries)

    async def thread(self, thread_id: str, /, *, owner: str) -> dict[str, Any]:
        """All that this process knows of a thread now, as JSON data. A page can be drawn from it alone."""
        conversation = self.conversation(owner, thread_id)
        transcripts = self._threads.of(conversation)
        for transcript in transcripts:
            await transcript.finish(self._runs)
        return await self._read(snapshots.Thread(conversation, transcripts).with_store)

    def _shown_to(self, conversation: str, request_id: str) -> Transcript | None:
        return self._threads.newest(conversation, lambda transcript: request_id in transcript.parts)

    def _left(self, transcript: Transcript, part: Part) -> None:
        part.readers -= 1
        if part.ending is None and not part.readers and self._on_disconnect == "cancel":
            transcript.run.cancel(events.DISCONNECT, resumable=True)

    # Starting and resuming

    async def _start_or_answer(self, conversation: str, given: ui.RunAgentInput, args: Args) -> Transcript | None:
        """A late answer starts nothing, and is shown how the run went on, if this process knows."""
        replies = inputs.replies(given)
        asking = self._threads.newest(conversation, lambda transcript: replies.keys() & transcript.asked.keys())
        if not replies or _has_new_message(given, asking):
            run_id = _run_id(conversation, given.run_id)
            run = Run(id=run_id, conversation=conversation, store=self._store, **self._limits)
            return self._start(run, conversation, given, args, self._on_conflict)
        part = asking and asking.part  # It is taken before the answer lets the run go on.
        questions = await self._blocking(partial(answers.give, replies, asking, self._store, conversation))
        transcript = await self._resume(conversation, questions, given, args)
        if transcript is None and asking is not None and not asking.left_open:
            transcript = asking
        if transcript is not None:
            transcript.parts.setdefault(given.run_id, part if part and transcript is asking else transcript.part)
        return transcript

    async def _resume(
        self, conversation: str, questions: Sequence[Question], given: ui.RunAgentInput, args: Args
    ) -> Transcript | None:
        """The transcript of the attempt that acts on the questions' answers. It starts one if this process has none."""
        run_id = await self._read(partial(answers.run_to_resume, questions)) if questions else None
        if run_id is None:
            return None
        latest = partial(self._threads.newest, conversation, lambda transcript: transcript.run.id == run_id)
        if (earlier := latest()) is not None:
            if RunControl(earlier.run).stop_reason is not None:
                await earlier.run.wait()
            turned_away = (outcome := earlier.run.outcome) is not None and not outcome.stored
            if not earlier.left_open and not turned_away:
                return earlier
        try:
            run = await self._blocking(partial(Run.resume, run_id, store=self._store, **self._limits))
        except NotResumable:
            return None
        if latest() is not earlier:  # Another request has resumed it meanwhile.
            return latest()
        shown = {call.id for message in given.messages for call in getattr(message, "tool_calls", None) or ()}
        pending = {call_id for question in questions for call_id in events.call_ids(question) & shown}
        pending.update(asked.call_id for asked in (earlier.left_open if earlier else ()))
        return self._start(run, conversation, given, args, "queue", pending)

    def _start(
        self,
        run: Run,
        conversation: str,
        given: ui.RunAgentInput,
        args: Args,
        on_conflict: Conflict,
        pending: Collection[str] = (),
    ) -> Transcript:
        def result_for(call_id: str) -> str:
            known = self._threads.newest(conversation, lambda transcript: call_id in transcript.results)
            if call_id in pending:
                return NEVER_STARTED.text
            return MAY_HAVE_HAPPENED.text if known is None else known.results[call_id]

        # Missing tool results are filled in when this run starts, since only then has the previous run ended.
        transcript = Transcript(run, given, partial(inputs.mend, given, result_for), pending)
        run.observe(transcript)
        try:
            self._runs.start(run, self._agent, given, *args, on_conflict=on_conflict)
        except ConversationBusy, RunExists:
            raise HTTPException(409, "This thread has a run already. Wait for it, or stop it.") from None
        except SupervisorClosed:
            raise HTTPException(503, "The server is shutting down.") from None
        except StoreError as error:
            raise HTTPException(503, _NO_STORE) from error
        self._threads.add(conversation, transcript)
        if self._store.keeps_runs:
            async_backend().spawn(partial(self._resume_when_answered, conversation, transcript, args))
        return transcript

    async def _resume_when_answered(self, conversation: str, transcript: Transcript, args: Args) -> None:
        """For an answer that reaches the store by another way than a request, such as `agentfsm answer`."""
        run = transcript.run
        if (outcome := await run.wait()).state != "paused" or not outcome.questions:
            return
        history = [*transcript.request.messages, *snapshots.messages_of(transcript.told)]
        given = transcript.request.model_copy(update={"messages": history, "run_id": run.id})
        while self._runs.get(run.id) is run:
            with suppress(HTTPException):
                decided = await self._read(lambda tx: tx.decided_questions([each.id for each in outcome.questions]))
                if await self._resume(conversation, decided, given, args) or len(decided) == len(outcome.questions):
                    return
            await sleep(_LOOK_FOR_ANSWERS)

    # The store

    async def _read[T](self, look: Callable[[Transaction], T]) -> T:
        def read() -> T:
            with self._store.transaction(write=False) as tx:
                return look(tx)

        return await self._blocking(read)

    async def _blocking[T](self, call: Callable[[], T]) -> T:
        try:
            return await to_thread.run_sync(call) if self._store.lanes else call()
        except StoreError as error:
            raise HTTPException(503, _NO_STORE) from error


def _run_id(conversation: str, request_id: str) -> str:
    """The same in every process, so that the store knows a request that is delivered again."""
    return digest(conversation, request_id)


def _has_new_message(given: ui.RunAgentInput, asking: Transcript | None) -> bool:
    if not given.messages or not isinstance(last := given.messages[-1], ui.UserMessage):
        return False
    if asking is None:
        return all(map(inputs.is_abandoned, given.resume or ()))
    return last.id not in asking.message_ids


def client_tool(name: str) -> Callable[..., Awaitable[Any]]:
    """A tool that the client executes. Make it a step like any other: it returns the content of the client's result."""

    async def tool(**arguments: Any) -> Any:
        return await current_step().wait_for_answer()

    tool.__name__ = tool.__qualname__ = checked_text("name", name)
    return tool
