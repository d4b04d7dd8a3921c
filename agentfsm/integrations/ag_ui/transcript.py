"""One run as AG-UI events, kept so that a client can read them at its own pace, and again.

The protocol has no run that waits: it ends its run at a question, and starts another with the answer. So a transcript
is in parts, one for each of those. A run that is resumed gets a new transcript for each attempt.

A transcript changes only under its run's lock.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from ag_ui import core as ui
from attrs import define, field

from agentfsm import Observer, Record, Run, Supervisor, Usage
from agentfsm.extension import NO_USAGE, RunControl, Signal, StepKind, StepView
from agentfsm.integrations.ag_ui import events
from agentfsm.integrations.core import NEVER_STARTED


@define(eq=False)
class Part:
    told: list[ui.BaseEvent] = field(factory=list)
    ending: events.Ending | None = None
    usage: Usage = NO_USAGE
    readers: int = 0


class Transcript(Observer):
    def __init__(
        self,
        run: Run,
        request: ui.RunAgentInput,
        mend: Callable[[], list[ui.ToolCallResultEvent]],
        pending: Iterable[str] = (),
    ) -> None:
        """`pending` are the ids of the calls that an earlier attempt has shown the client without a result."""
        self.run = run
        self.lock = RunControl(run).lock
        self.part = Part()
        """The part that is being written."""
        self._earlier: list[Part] = []
        self.parts = {request.run_id: self.part}
        """By the client's run id."""
        self.changed = Signal()
        self.message_ids = {message.id for message in request.messages}
        self.request = request
        self.opening = [message for message in request.messages[-1:] if isinstance(message, ui.UserMessage)]
        """The user's message that the request ended with, if it did."""
        self.calls: dict[str, StepView] = {}
        self.results: dict[str, str] = {}
        """Both are by the tool call's id."""
        self.asked: dict[str, events.Asked] = {}
        """By the id that the client knows each question by."""
        self.left_open: list[events.Asked] = []
        """The questions that have outlived the run. An answer to one of them resumes it."""
        self._mend = mend
        self._pending = set(pending)
        self._cut_off: set[StepView] = set()
        """The steps that a stop has found waiting for an answer. The outcome says whether they get a result."""
        self._taken = {call.id for m in request.messages for call in getattr(m, "tool_calls", None) or ()}
        self._open: dict[StepView, str | None] = {}
        """With its tool call's id, if the client is shown it as one."""
        self._speaking: dict[StepView, str] = {}
        self._message_id = events.wire_id("message", run.id)
        self._said: list[str] = []
        self._state: dict[str, Any] = {}

    @property
    def told(self) -> list[ui.BaseEvent]:
        """The events of all its parts, without their endings."""
        return [event for part in (*self._earlier, self.part) for event in part.told]

    def _add(self, *added: ui.BaseEvent) -> None:
        self.part.told += added
        changed, self.changed = self.changed, Signal()
        changed.set()

    # What the run does

    def run_started(self, run: Run) -> None:
        if run is self.run:
            self._add(*(result for result in self._mend() if result.tool_call_id not in self._pending))
            self._tell_state()

    def recorded(self, record: Record, step: StepView | None) -> None:
        if record.source == "awaiting_input" and record.stop_reason is not None:
            self._cut_off.update(_with_outer_steps(step))
        # A step has its result only after its last row, and the run's row for that comes next.
        for closed in [each for each in self._open if each.closed and each not in self._cut_off]:
            self._close(closed)
        if step is None:
            self._tell_state()
        elif record.trigger in ("start", "ask", "replay", "skip") and self.part.ending is None:
            self._begin(step, asks=record.trigger == "ask")

    def streamed(self, step: StepView, text: str) -> None:
        if step.kind is StepKind.MODEL and step in self._open and _is_outermost(step):
            if step not in self._speaking:
                self._speaking[step] = events.wire_id("message", step.id)
                self._add(ui.TextMessageStartEvent(message_id=self._speaking[step], role="assistant"))
            self._said.append(text)
            self._add(ui.TextMessageContentEvent(message_id=self._speaking[step], delta=text))

    def run_ended(self, run: Run) -> None:
        if run is self.run and (outcome := run.outcome) is not None:
            if outcome.state in ("paused", "cancelled"):
                stored = {question.id for question in outcome.questions}
                self.left_open = [asked for asked in self.asked.values() if asked.question.id in stored]
            self._close_calls()
        self._add()

    def _tell_state(self) -> None:
        state = {"state": str(self.run.state), "phase": self.run.phase}
        if state != self._state:
            self._state = state
            self._add(ui.CustomEvent(name="agentfsm.state", value=state))

    def _begin(self, step: StepView, *, asks: bool) -> None:
        call_id = self._open.setdefault(step, None)
        if step.kind is StepKind.MODEL and not asks:
            if _is_outermost(step):
                self._message_id = events.wire_id("message", step.id)
        elif call_id is None and (asks or _is_outermost(step)):
            call_id = self._announce(step)
        if asks and call_id is not None and (question := step.last_question) is not None:
            if events.is_client_tool(question):
                self.asked[call_id] = events.Asked(step, question, call_id, None)
            else:
                interrupt = events.interrupt(question, call_id, events.arguments_text(step))
                self.asked[question.id] = events.Asked(step, question, call_id, interrupt)
        self._add()

    def _announce(self, step: StepView) -> str:
        call_id = step.tool_call_id
        if call_id is not None and call_id in self._pending:
            self._pending.remove(call_id)
            self._open[step], self.calls[call_id] = call_id, step
            return call_id
        if not call_id or call_id in self._taken:  # Models reuse ids, and a client would take two calls for one.
            call_id = events.wire_id("call", step.id)
        self._taken.add(call_id)
        self._open[step], self.calls[call_id] = call_id, step
        self._add(
            ui.ToolCallStartEvent(tool_call_id=call_id, tool_call_name=step.name, parent_message_id=self._message_id),
            ui.ToolCallArgsEvent(tool_call_id=call_id, delta=events.arguments_text(step)),
            ui.ToolCallEndEvent(tool_call_id=call_id),
        )
        return call_id

    def _close(self, step: StepView) -> None:
        if step.kind is StepKind.MODEL:
            self.part.usage += step.record().usage or Usage()
            self._end_text(step, incomplete=step.record().incomplete)
        if (call_id := self._open.pop(step)) is not None:
            text = self.results[call_id] = events.result_text(step)
            self._add(events.tool_result(call_id, text))

    def _end_text(self, step: StepView, *, incomplete: bool = False) -> None:
        if message_id := self._speaking.pop(step, None):
            metadata = {"agentfsm": {"incomplete": True}} if incomplete else None
            self._add(ui.TextMessageEndEvent(message_id=message_id, metadata=metadata))

    # Ending a part

    def waiting(self) -> list[events.Asked]:
        """The questions that a live step awaits the answer to."""
        latest = {asked.step: asked for asked in self.asked.values()}
        return [asked for step, asked in latest.items() if step.status == "awaiting_input" and not step.interrupted]

    def pause(self) -> None:
        """Ends the part at its questions, unless a tool is still at work."""
        questions = self.waiting()
        waiting = {each for asked in questions for each in _with_outer_steps(asked.step)}
        working = (step for step in self._open if step.status == "running" and step not in waiting)
        if questions and all(step.kind is StepKind.MODEL for step in working):
            for step in list(self._speaking):
                self._end_text(step)
            self._end_part(events.waiting_for(questions))
            self._earlier.append(self.part)
            self.part = Part()

    async def finish(self, runs: Supervisor) -> None:
        """Ends the last part, if the run has ended. This is called outside the run's lock."""
        answer = None
        if self.run.state in ("completed", "max_turns", "over_budget"):
            with suppress(Exception):
                answer = await runs.result(self.run)
        with self.lock:
            self._finish(answer)

    def _finish(self, answer: object) -> None:
        """An answer in text is sent now, unless it has just been streamed."""
        if self.part.ending is None and (outcome := self.run.outcome) is not None:
            if isinstance(answer, str) and not "".join(self._said).rstrip().endswith(answer.strip()):
                message_id = events.wire_id("answer", self.run.id)
                self._add(
                    ui.TextMessageStartEvent(message_id=message_id, role="assistant"),
                    ui.TextMessageContentEvent(message_id=message_id, delta=answer),
                    ui.TextMessageEndEvent(message_id=message_id),
                )
            self._end_part(events.ending_of(outcome, self.left_open))

    def _close_calls(self) -> None:
        """A call whose question is left open gets no result, since a resume will give it its true one."""
        resumable = {step for asked in self.left_open for step in _with_outer_steps(asked.step)}
        for step, call_id in list(self._open.items()):
            if step not in resumable:
                self._close(step)
            elif call_id is not None:
                self.results[call_id] = events.result_text(step)
        for call_id in self._pending:
            self.results[call_id] = NEVER_STARTED.text
            self._add(events.tool_result(call_id, NEVER_STARTED.text))

    def _end_part(self, ending: events.Ending) -> None:
        ending.usage = events.token_usage(self.part.usage)
        self.part.ending = ending
        self._add()


def _is_outermost(step: StepView) -> bool:
    """What happens inside a tool, such as another agent's talk, is not the conversation's."""
    return step.outer is None


def _with_outer_steps(step: StepView | None) -> Iterator[StepView]:
    while step is not None:
        yield step
        step = step.outer
