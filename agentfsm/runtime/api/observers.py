"""The base class of whatever wants to be told what runs do."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from agentfsm.machine.records import Record
from agentfsm.runtime.api.run import Run
from agentfsm.runtime.steps.view import StepView


class Observer:
    """Its methods are called on any thread, and all but the last two under the run's lock, so they must be quick.

    A failure is logged and changes nothing, except in `wrap`.
    """

    def run_started(self, run: Run) -> None:
        """Called in the context that the agent will run in."""

    def recorded(self, record: Record, step: StepView | None) -> None:
        """A row was taken, by `step` or else by a run or its phases."""

    def streamed(self, step: StepView, text: str) -> None:
        """A piece of text is on its way from a step's stream to the consumer."""

    def checkpointed(self, run: Run) -> None:
        """A checkpoint has been stored, and the agent has yet to go on."""

    def lookup_failed(self, step: StepView, error: Exception) -> None:
        """A write's lookup has raised this error, or has returned something that is no verdict."""

    def run_ended(self, run: Run) -> None:
        """Its outcome is ready."""

    def around(self, step: StepView) -> AbstractContextManager[object]:
        """Entered before a step's function is called, in its task and context, and left when the function ends."""
        return nullcontext()

    def wrap(self, step: StepView, function: Callable[..., Any]) -> Callable[..., Any]:
        """What to call in place of a step's function. The test kit injects its faults here."""
        return function
