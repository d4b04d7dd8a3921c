"""What `run` and `resume` print once a run has ended."""

import json
import os
import re
import sys
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from agentfsm import Outcome, StoreError
from agentfsm.cli.output import effect_data, question_data
from agentfsm.cli.screen import Screen
from agentfsm.cli.stores import command
from agentfsm.machine.codec import to_data
from agentfsm.machine.text import printable

EXIT_CODES = {
    "completed": 0,
    "failed": 1,
    "cancelled": 3,
    "timed_out": 4,
    "max_turns": 5,
    "over_budget": 6,
    "effect_uncertain": 7,
    "paused": 8,
}

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_CONTROL = re.compile(r"\r(?!\n)|[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


@frozen
class Ending:
    outcome: Outcome
    answer: Any
    screen: Screen

    def explain(self, place: str, agent: Sequence[str], options: Mapping[str, str | None]) -> None:
        outcome = self.outcome
        lines = ["", *self._failure(), *str(evolve(outcome, resumable=False)).splitlines()]
        if outcome.uncertain and place != ":memory:":
            lines.append(f"  To settle it: {command(place, 'review')}")
        if outcome.questions and place != ":memory:":
            lines.append(f"  To answer it: {command(place, 'questions')}")
        if outcome.resumable and place != ":memory:":
            words = [word for pair in {**options, **self._used_up()}.items() for word in pair if word is not None]
            lines.append(f"  To resume it: {command(place, 'resume', outcome.run_id, *agent, *words)}")
        self.screen.line("\n".join(map(printable, lines)))

    def _used_up(self) -> dict[str, str]:
        """The option that a resume must raise. It keeps the run's counts, so the same limit would stop it at once."""
        limit = "turns" if self.outcome.stop_reason == "max_turns" else self.outcome.limit
        return {f"--max-{limit.replace('_', '-')}": "MORE"} if limit in ("turns", "tokens", "tool_calls") else {}

    def _failure(self) -> list[str]:
        """The agent's own error comes with its traceback, less our frames."""
        error = self.outcome.error
        if error is None or self.outcome.stop_reason != "fail":
            return []
        if isinstance(error, StoreError):
            return [f"agentfsm: {error}"]
        report = traceback.TracebackException.from_exception(error)
        _drop_our_frames(report)
        return "".join(report.format()).splitlines()

    def print_answer(self) -> None:
        if self.answer is None:
            return
        data = _plain(self.answer)
        text = data if isinstance(data, str) else json.dumps(data, indent=2, ensure_ascii=False)
        if sys.stdout.isatty():  # A model's words must not drive the terminal.
            text = _CONTROL.sub(lambda match: printable(match[0]), text)
        sys.stdout.flush()
        sys.stdout.buffer.write(f"{text}\n".encode(sys.stdout.encoding, "backslashreplace"))

    def print_json(self, descriptor: int) -> None:
        outcome = self.outcome
        failed = outcome.stop_reason == "fail" and outcome.error is not None
        data = {
            "answer": _plain(self.answer),
            **to_data(outcome),
            "uncertain": [effect_data(effect) for effect in outcome.uncertain],
            "questions": [question_data(question) for question in outcome.questions],
            "error": f"{type(outcome.error).__name__}: {outcome.error}" if failed else None,
        }
        with open(descriptor, "w", encoding="ascii") as stdout:
            print(json.dumps(data), file=stdout)


def _drop_our_frames(report: traceback.TracebackException) -> None:
    reports = [report]
    for each in reports:
        each.stack[:] = [frame for frame in each.stack if not frame.filename.startswith(_PACKAGE)]
        reports += filter(None, (each.__cause__, each.__context__, *(each.exceptions or ())))


def _plain(answer: Any) -> Any:
    """As JSON data if it has such a form, and else as text."""
    if isinstance(answer, bytes):  # Their JSON form is base85, which nobody could read.
        return answer.decode(errors="backslashreplace")
    try:
        return json.loads(json.dumps(to_data(answer), allow_nan=False))
    except Exception:
        return str(answer)
