"""A write's result in its stored form, and the answer that it gives to a later call, which is then not sent."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from agentfsm.machine.codec import dumps, from_data
from agentfsm.machine.effects import Effect
from agentfsm.runtime.errors import AlreadyApplied
from agentfsm.runtime.ledger import Ledger
from agentfsm.runtime.spec import Spec, function_name
from agentfsm.runtime.step import Step

_MASKED = '"**********"'
"""How pydantic writes a secret."""


def stored_form(result: Any) -> str | None:
    with suppress(Exception):
        return dumps(result)
    return None


def replayable_form(result: Any, spec: Spec) -> str | None:
    """`None` if its declared type would make something else of it, as when a union's members have the same fields."""
    text, declared = stored_form(result), spec.result_type
    if text is None or declared is Any or (declared is type(result) and declared in (dict, list, str, int)):
        return text
    with suppress(Exception):
        restored = _restored(text, spec)
        alike = type(restored) is type(result) and stored_form(restored) == text and _MASKED not in text
        if alike or restored == result or restored == json.loads(text):
            return text
    return None


def _restored(text: str | None, spec: Spec) -> Any:
    if text is None or (data := json.loads(text)) is None:
        return None
    with suppress(ValueError):  # A reviewer's result, or an old one, may not fit the declared type.
        return from_data(data, spec.result_type)
    return data


def answer_from(earlier: Effect, write: Step, ledger: Ledger, *, identical: bool) -> None:
    key, results = earlier.idempotency_key, ledger.results
    known = key in results or earlier.result is not None
    result = results[key] if key in results else _restored(earlier.result, write.spec)
    with write.execution.gate:
        if write.machine.state != "pending":
            return
        write.key = key
        if identical and known and _takes_a_value(write):
            write.result = result
            write.fire("replay")
            write.close()
        else:
            write.skip(AlreadyApplied(earlier, result))


def _takes_a_value(write: Step) -> bool:
    """A lambda can't be marked async, so one that is called on a loop may stand for something to await."""
    spec = write.spec
    unsure = write.caller_host.blocks_a_loop and not spec.proven and function_name(spec.function) == "<lambda>"
    return not (spec.streams or (unsure and write.tool_call is None))
