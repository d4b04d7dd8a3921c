"""The `reconcile` command."""

import asyncio
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import typer

import agentfsm as fsm
from agentfsm.cli import values
from agentfsm.cli.errors import refuse
from agentfsm.cli.loading import load_agents_module
from agentfsm.cli.output import WAITING, AsJson, effect_data, say, say_json
from agentfsm.cli.stores import DEFAULT_STORE, Place, command, opened
from agentfsm.extension import may_look_up
from agentfsm.machine.text import counted

Functions = list[Callable[..., Any]]
_DEEPEST = 4
"""Enough for `WRITES = {"refund": {"reconcile": find_refund}}`, also inside a class."""
_NO_LOOKUP = "no lookup in this file is for it"


def reconcile(
    file: Annotated[str, typer.Argument(metavar="FILE.py", help="It defines or imports the writes, or their lookups.")],
    watch: Annotated[bool, typer.Option("--watch", help="Go on until it is interrupted.")] = False,
    every: Annotated[Any, typer.Option(parser=values.time_span, metavar="TIME", help="With --watch.")] = "30",
    place: Place = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """Run the lookups for all uncertain writes, without running an agent.

    It exits with 1 if any write is still uncertain.
    """
    with opened(place) as store:
        sys.path.append(os.getcwd())
        named = [value for name, value in vars(load_agents_module(file)).items() if name != "__builtins__"]
        functions = [function for function in _functions_in(named, _DEEPEST) if may_look_up(function)]
        if not functions:
            refuse(f"{file} has no lookup. Name the file that declares the writes with reconcile=.")
        if watch:
            with suppress(KeyboardInterrupt):
                asyncio.run(_watch(functions, store, every, as_json=as_json))
            return
        answers = asyncio.run(_answers(functions, store))
    left = sum(effect.status == "uncertain" for effect, _ in answers)
    if as_json:
        say_json([effect_data(effect) for effect, _ in answers])
    else:
        ending = f"{counted(left, 'write')} still uncertain. See: {command(place, 'review')}"
        say(*(_line(*answer) for answer in answers), ending if left else "Nothing is uncertain.")
    if left:
        raise typer.Exit(WAITING)


def _functions_in(value: Any, depth: int) -> Iterator[Callable[..., Any]]:
    """Any of them may be a lookup, and only one that a write has named is ever called."""
    if inspect.isfunction(value) or inspect.ismethod(value) or isinstance(value, partial):
        yield value
    elif isinstance(value, staticmethod):
        yield value.__func__
    elif inspect.isclass(value):
        yield from _functions_in(vars(value), depth)
    elif depth and isinstance(value, Mapping | list | tuple):
        for member in list(value.values() if isinstance(value, Mapping) else value):
            yield from _functions_in(member, depth - 1)


async def _answers(functions: Functions, store: fsm.Store) -> list[tuple[fsm.Effect, str]]:
    """Each write that was uncertain, as it is now, with what became of its lookup."""
    doubts = fsm.uncertain(store)
    answers = {doubt.idempotency_key: (doubt, _NO_LOOKUP) for doubt in doubts}
    for effect in await fsm.reconcile(*functions, store=store) if doubts else ():
        answers[effect.idempotency_key] = effect, f"its lookup {effect.lookups[-1].answer}"
    still = {doubt.idempotency_key for doubt in fsm.uncertain(store)}
    return [answer for key, answer in answers.items() if key in still or answer[1] != _NO_LOOKUP]


async def _watch(functions: Functions, store: fsm.Store, every: float, *, as_json: bool) -> None:
    """One loop serves every round, since an async lookup's client is tied to the loop that first used it."""
    shown: set[str] = set()
    while True:
        try:
            news = {_line(effect, words): effect for effect, words in await _answers(functions, store)}
        except fsm.StoreError as error:
            typer.echo(f"{error} It will be tried again.", err=True)
        else:
            for line in [line for line in news if line not in shown]:
                say_json(effect_data(news[line])) if as_json else say(line)
            shown = set(news)
        await asyncio.sleep(every)


def _line(effect: fsm.Effect, words: str) -> str:
    return f"{effect.idempotency_key}  {effect.title}: {words}, so it is {effect.status}."
