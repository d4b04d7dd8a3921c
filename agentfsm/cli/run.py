"""The `run` and `resume` commands."""

import hashlib
import inspect
import json
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from functools import partial
from typing import Annotated, Any

import typer

from agentfsm import Budget, NotResumable, Run, RunExists
from agentfsm.cli import process, values
from agentfsm.cli.diagram import definition
from agentfsm.cli.ending import EXIT_CODES, Ending
from agentfsm.cli.errors import refuse
from agentfsm.cli.loading import load_agent
from agentfsm.cli.output import AsJson
from agentfsm.cli.progress import Progress
from agentfsm.cli.prompts import Prompts
from agentfsm.cli.screen import Screen
from agentfsm.cli.stores import DEFAULT_STORE, Place, RunId, checked, full_id, reported, store_at
from agentfsm.extension import Limits, RunControl, in_thread, yields

_AFTER_A_STOP = 1.0
"""Seconds that threads and exit handlers get once a run has stopped. After one that completed, they get its grace."""

_TERMS = ("deadline", "max_turns", "grace", "pause_after", "max_tokens", "max_tool_calls", "phases")

Target = Annotated[str, typer.Argument(metavar="FILE.py:FUNCTION", help="The agent, async or sync.")]
Words = Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="Its arguments.")]
Deadline = Annotated[Any, typer.Option(parser=values.time_limit, metavar="TIME", help="Such as 30, 5m or none.")]
MaxTurns = Annotated[Any, typer.Option(parser=values.count_limit, metavar="N", help="The most model calls, or none.")]
Grace = Annotated[Any, typer.Option(parser=values.time_span, metavar="TIME", help="The longest that a stop takes.")]
PauseAfter = Annotated[
    Any, typer.Option(parser=values.time_limit, metavar="TIME", help="Pause once a question has waited this long.")
]
MaxTokens = Annotated[int | None, typer.Option(min=0, metavar="N", help="A budget of tokens.")]
MaxToolCalls = Annotated[int | None, typer.Option(min=0, metavar="N", help="A budget of tool calls.")]
Phases = Annotated[str | None, typer.Option(metavar="FILE.py:NAME", help="The Definition of the run's phases.")]
Trio = Annotated[bool, typer.Option("--trio", help="Run it on trio instead of asyncio.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")]


def run(
    context: typer.Context,
    target: Target,
    words: Words = None,
    deadline: Deadline = "600",
    max_turns: MaxTurns = "50",
    grace: Grace = "5",
    pause_after: PauseAfter = None,
    max_tokens: MaxTokens = None,
    max_tool_calls: MaxToolCalls = None,
    phases: Phases = None,
    id: Annotated[str | None, typer.Option("--id", metavar="ID", help="The run's id. By default a random one.")] = None,
    conversation: Annotated[str | None, typer.Option(metavar="NAME", help="Its runs share one ledger.")] = None,
    place: Place = DEFAULT_STORE,
    trio: Trio = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Run an agent, and print its answer.

    The first Ctrl-C cancels it, and a second leaves at once. Exit codes: 0 completed, 1 failed, 2 bad input,
    3 cancelled, 4 timed_out, 5 max_turns, 6 over_budget, 7 effect_uncertain, 8 paused.
    """
    for option, value in (("--id", id), ("--conversation", conversation)):
        if value is not None:
            checked(option, value)
    launch = _Launch(context, target, words or [], place, trio=trio, quiet=quiet, as_json=as_json)
    limits = _limits(deadline, max_turns, grace, max_tokens, max_tool_calls, phases) | Limits(pause_after=pause_after)
    store = store_at(place, create=True)
    launch.see_through(Run(id=id, conversation=conversation, store=store, **limits), grace)


def resume(
    context: typer.Context,
    id: RunId,
    target: Target,
    words: Words = None,
    deadline: Deadline = "600",
    max_turns: MaxTurns = "50",
    grace: Grace = "5",
    pause_after: PauseAfter = None,
    max_tokens: MaxTokens = None,
    max_tool_calls: MaxToolCalls = None,
    phases: Phases = None,
    new_arguments: Annotated[bool, typer.Option("--new-arguments", help="Allow other ARGS than last time.")] = False,
    place: Place = DEFAULT_STORE,
    trio: Trio = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Call the agent of a stopped or crashed run again.

    Its turns, ledger and last checkpoint are kept, so no write is sent twice. The exit codes are those of run.
    """
    store = store_at(place)
    launch = _Launch(context, target, words or [], place, trio=trio, quiet=quiet, as_json=as_json)
    limits = _limits(deadline, max_turns, grace, max_tokens, max_tool_calls, phases) | Limits(pause_after=pause_after)
    with reported():
        with store.transaction(write=False) as tx:
            stored = tx.run(id := full_id(tx, id, to_change=True))
        if stored is not None and stored.phase is not None and phases is None:
            refuse(f"Run {id} is in the phase {stored.phase!r}. Name its phases with --phases FILE.py:NAME.")
        resumed = Run.resume(id, store=store, **limits)
        if stored is not None and stored.arguments not in (None, launch.digest_for(id)) and not new_arguments:
            refuse(
                f"Run {id} was started with other arguments, and these could make it write to something else. "
                "Give it the same ones, or add --new-arguments if you mean it."
            )
    if stored is not None and stored.owner is not None and not quiet:
        launch.screen.line("This run has not ended. It is resumed only if its process has gone silent.")
    launch.see_through(resumed, grace)


def _limits(
    deadline: float | None, turns: int | None, grace: float, tokens: int | None, calls: int | None, phases: str | None
) -> Limits:
    return Limits(
        deadline=deadline,
        max_turns=turns,
        grace=grace,
        thread="own",  # The command must be able to exit, whatever the agent's code is blocked in.
        budget=None if tokens is None and calls is None else Budget(tokens=tokens, tool_calls=calls),
        phases=None if phases is None else definition(phases),
    )


def _terms(context: typer.Context) -> dict[str, str | None]:
    """The options that a resume must be given again, if they are not at their defaults. A flag has no value."""
    terms: dict[str, str | None] = {"--trio": None} if context.params["trio"] else {}
    for option in context.command.params:
        if option.name in _TERMS and (word := _word(context.params[option.name])) != (option.default or "none"):
            terms[option.opts[0]] = word
    return terms


def _word(value: object) -> str:
    return f"{value:f}".rstrip("0").rstrip(".") if isinstance(value, float) else "none" if value is None else str(value)


class _Launch:
    """An agent that is loaded and ready, so that a bad command line stores no run."""

    def __init__(
        self,
        context: typer.Context,
        target: str,
        words: list[str],
        place: str,
        *,
        trio: bool,
        quiet: bool,
        as_json: bool,
    ) -> None:
        self._options = _terms(context)
        self._json_to = process.reserve_stdout() if as_json else None
        self._execute = _on_trio() if trio else Run.execute_sync
        self._quiet = quiet
        self._patient = context.params["pause_after"] is not None
        self._place = place
        self._shown = [target, "ARGS"] if words else [target]  # Arguments may be private, and stderr may be logged.
        self.screen = Screen()
        sys.path.append(os.getcwd())  # An agent in a package imports the rest by its full name.
        agent = load_agent(target)
        if inspect.isclass(agent) or not callable(agent):
            kind = "a class" if inspect.isclass(agent) else f"of type {type(agent).__name__}"
            refuse(f"{target} is {kind}. Name a function that runs your agent.")
        if yields(agent):
            refuse(f"{target} is a generator, so calling it does nothing. Name a function that consumes it.")
        self._arguments = values.arguments(agent, words, target)
        self._agent = partial(agent, *self._arguments)

    def digest_for(self, run_id: str) -> str:
        """Of the arguments as the agent gets them. With the run's id, two runs don't show that theirs were equal."""
        return hashlib.sha256(json.dumps([run_id, self._arguments], default=str).encode()).hexdigest()

    def see_through(self, run: Run, grace: float) -> None:
        answer, error = None, None
        RunControl(run).keep_arguments(self.digest_for(run.id))
        run.observe(Prompts(run, self.screen, patient=self._patient))
        process.stop_on_signals(run)
        with self.screen.shared(), nullcontext() if self._quiet else Progress(run, self.screen):
            try:
                answer = self._execute(run, self._agent)
            except BaseException as raised:
                error = raised
        outcome = run.outcome
        assert outcome is not None
        if isinstance(error, NotResumable | RunExists) and not outcome.stored:
            refuse(str(error).replace("Run.resume", "agentfsm resume"))
        ending = Ending(outcome, answer, self.screen)
        if outcome.state != "completed" or not self._quiet or not outcome.stored:
            ending.explain(self._place, self._shown, self._options)
        with suppress(BrokenPipeError):
            ending.print_answer() if self._json_to is None else ending.print_json(self._json_to)
        patience = 0 if outcome.still_running else grace if outcome.state == "completed" else _AFTER_A_STOP
        process.leave(EXIT_CODES[outcome.state], patience=patience)


def _on_trio() -> Callable[[Run, Any], Any]:
    try:
        import trio
    except ImportError:
        refuse("--trio needs trio. Install agentfsm with its `trio` extra.")

    def execute(run: Run, agent: Any) -> Any:
        # On a daemon thread, because `trio.run` never returns while a task swallows its cancels.
        result: Future[Any] = Future()

        async def main() -> None:
            try:
                result.set_result(await run.execute(agent))
            except BaseException as error:
                result.set_exception(error)

        in_thread(partial(trio.run, main))
        return result.result()

    return execute
