"""The `review` and `resolve` commands."""

import json
from functools import partial
from typing import Annotated, Any, NoReturn

import typer

import agentfsm as fsm
from agentfsm import Applied, NotApplied
from agentfsm.cli.errors import refuse
from agentfsm.cli.output import WAITING, AsJson, Check, effect_data, notice_lines, say, say_json, say_paragraphs
from agentfsm.cli.stores import DEFAULT_STORE, Place, checked, command, only, opened
from agentfsm.machine.account import doubt
from agentfsm.machine.text import counted


def review(
    check: Check = False,
    place: Place = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """List the writes that may or may not have happened."""
    with opened(place) as store:
        effects = fsm.uncertain(store)
    if as_json:
        say_json([effect_data(effect) for effect in effects])
    elif not effects:
        say("Nothing is uncertain.")
    else:
        heading = f"{counted(len(effects), 'write')} may or may not have happened. Ask the service, by key or subject."
        say_paragraphs([heading], *(notice_lines(doubt(effect, partial(command, place))) for effect in effects))
    if check and effects:
        raise typer.Exit(WAITING)


def resolve(
    key: Annotated[str, typer.Argument(metavar="KEY", help="The write's idempotency key, or the start of it.")],
    applied: Annotated[bool, typer.Option("--applied", help="It happened, so it is not sent again.")] = False,
    result: Annotated[str | None, typer.Option(metavar="JSON", help="With --applied: what it would return.")] = None,
    not_applied: Annotated[bool, typer.Option("--not-applied", help="It didn't happen, and no longer can.")] = False,
    by: Annotated[str | None, typer.Option(metavar="NAME", help="Who says so. By default your login name.")] = None,
    place: Place = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """Give your verdict on an uncertain write."""
    if applied == not_applied:
        refuse("Give either --applied or --not-applied.")
    if not_applied and result is not None:
        refuse("A write that was not applied has no result. Leave out --result.")
    verdict = Applied(None if result is None else _parsed(result)) if applied else NotApplied()
    key = checked("KEY", key.strip().lower())  # Keys are hexadecimal, and are often pasted from a service's page.
    with opened(place) as store:
        with store.transaction(write=False) as tx:
            key = only([effect.idempotency_key for effect in tx.unresolved(prefix=key)], key)
            if tx.effect(key) is None:  # A short key finds only what is unresolved, so it may be settled already.
                refuse(f"No unresolved write has a key that starts with {key!r}. See: {command(place, 'review')}")
        effect = fsm.resolve(key, verdict, store, by=by and checked("--by", by))
    consequence = "It will not be sent again by accident." if applied else "It may now be sent again."
    say_json(effect_data(effect)) if as_json else say(f"{effect.title} is {effect.status}. {consequence}")


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=_no_constant)
    except (ValueError, RecursionError) as error:
        refuse(f"""--result is not JSON: {error}. Write it like '{{"id": "re_1"}}', or '"some text"'.""")


def _no_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is no JSON value")
