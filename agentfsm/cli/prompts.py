"""Puts a run's questions to whoever is at stdin, one at a time."""

import json
import threading
from queue import SimpleQueue

from agentfsm import Observer, Question, Record, Run, StoreError
from agentfsm.cli.screen import Screen
from agentfsm.extension import StepView
from agentfsm.machine.text import printable


class Prompts(Observer):
    def __init__(self, run: Run, screen: Screen, *, patient: bool) -> None:
        """A `patient` one leaves the run waiting when stdin has ended, for an answer from another process."""
        self._patient = patient
        self._run = run
        self._screen = screen
        self._asked: SimpleQueue[str | None] = SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def recorded(self, record: Record, step: StepView | None) -> None:
        if record.machine == "step" and record.trigger == "ask":
            self._asked.put(record.step_id)

    def _serve(self) -> None:
        while True:
            step_id = self._asked.get()
            for question in self._run.waiting:
                if question.step_id == step_id:
                    self._ask(question)

    def _ask(self, question: Question) -> None:
        if question.approval:
            shown = json.dumps(question.content, default=repr, ensure_ascii=False, skipkeys=True)
            prompt = f"Approve {question.name} {shown}? [y/N]"
        else:
            prompt = f"{question.name} asks: {question.content}"
        self._screen.line(printable(prompt))
        reply = _next_line()
        if reply:
            value = reply.strip().lower() in ("y", "yes") if question.approval else reply.rstrip("\r\n")
            self._answer(question, value)
        elif not self._patient:  # The end of stdin is no refusal, so the agent must not be told of one.
            self._screen.line("Nobody is at stdin to answer, so the run pauses.")
            self._run.pause()

    def _answer(self, question: Question, value: object) -> None:
        try:
            if not self._run.answer(question.step_id, value):
                self._screen.line("That question was no longer open, so your answer has changed nothing.")
        except StoreError as error:
            self._screen.line(f"Your answer could not be stored: {error}")
            self._ask(question)


def _next_line() -> str:
    """Unbuffered: a thread that waits in `sys.stdin` holds its lock, and Python then aborts as it exits."""
    try:
        with open(0, "rb", buffering=0, closefd=False) as stdin:
            return stdin.readline().decode("utf-8-sig", errors="replace")
    except OSError:
        return ""
