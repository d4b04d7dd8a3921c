"""The turns of one call of the SDK's runner. The SDK erases a turn that is cut short, so this saves it."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from agents import (
    ApplyPatchResult,
    ItemHelpers,
    ModelResponse,
    RunResultStreaming,
    Session,
    ShellResult,
    Usage,
    UserError,
)
from agents.run_internal.tool_execution import normalize_shell_output_entries, serialize_shell_output
from openai.types.responses import ResponseFunctionToolCall

from agentfsm.integrations.core import NEVER_STARTED, UNCHECKED, Answered, Asked, Call, Policy, Result
from agentfsm.integrations.core.loop import part

TURNS: ContextVar[Turns | None] = ContextVar("agentfsm.turns", default=None)

_CALLS = ("function_call", "custom_tool_call", "shell_call", "local_shell_call", "apply_patch_call")
_OUTPUTS = tuple(f"{call}_output" for call in _CALLS)


def current_turns() -> Turns:
    turns = TURNS.get()
    if turns is None:
        raise UserError(
            "This agent is guarded, so it must be run by agents.Runner. If you call set_default_agent_runner, call it "
            "before openai_agents.guard."
        )
    return turns


class Turns:
    reply: Sequence[Any] = ()
    """The output of the turn's model call, once it is whole."""
    streamed: RunResultStreaming | None = None
    _input: Any = ()
    _mending: asyncio.Task[None] | None = None

    def __init__(self, grace: float, session: Session | None) -> None:
        self._grace, self._session = grace, session
        self._calls: dict[str | None, tuple[Call, ResponseFunctionToolCall | None, bool]] = {}

    def begin(self, input: Any) -> None:
        """The SDK has saved the turn before."""
        self._input, self.reply, self._calls = input, (), {}

    def call(
        self,
        policy: Policy,
        name: str,
        call_id: str | None,
        request: ResponseFunctionToolCall | None = None,
        checked: bool = False,
    ) -> Call:
        call = Call(policy, Asked(call_id, name, request and request.arguments), self._history)
        self._calls[call_id] = call, request, checked
        return call

    def _history(self) -> Iterable[Asked | Answered]:
        for item in () if isinstance(self._input, str) else self._input:
            if part(item, "type") in _CALLS:
                yield Asked(part(item, "call_id"), part(item, "name"), part(item, "arguments"))
            elif part(item, "type") in _OUTPUTS:
                yield Answered(part(item, "call_id"), text := part(item, "output"), "timed out after" in str(text))

    def saved(self) -> None:
        """The SDK has ended in its own time."""
        self.begin(())

    async def mend(self) -> None:
        """Happens once, and goes on if its caller is cancelled."""
        if self._mending is None and self._calls and self._session is not None:
            self._mending = asyncio.create_task(self._mend(self._session))
        if self._mending is not None:
            await asyncio.shield(self._mending)

    async def _mend(self, session: Session) -> None:
        streamed = self.streamed
        task = None if streamed is None else streamed.run_loop_task
        if streamed is not None and _ended_by_itself(streamed):
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(self._grace / 2):
                for call, _, _ in list(self._calls.values()):
                    await call.settle()
                if task is not None:
                    await asyncio.wait([task])
        turn = self._turn()
        hosted = {item["call_id"] for item in turn if item.get("type") in _OUTPUTS}
        outputs = [self._output(item) for item in turn if item.get("type") in _CALLS and item["call_id"] not in hosted]
        # After a tool's error, or to ask for approval, the SDK has saved a part of the turn.
        stored = {_key(item) for item in await session.get_items(limit=2 * len(turn) + _SLACK)}
        if any(_key(item) in stored for item in turn if "call_id" in item):
            turn = [item for item in turn if "call_id" in item]
        if missing := [item for item in (*turn, *outputs) if "call_id" not in item or _key(item) not in stored]:
            await session.add_items(missing)

    def _turn(self) -> list[Any]:
        """A turn that goes on after an approval has calls but no reply."""
        replied = {part(item, "call_id") for item in self.reply}
        others = [request for id, (_, request, _) in self._calls.items() if request and id not in replied]
        return ModelResponse([*self.reply, *others], Usage(), None).to_input_items()

    def _output(self, item: Any) -> Any:
        call, request, checked = self._calls.get(item["call_id"], (None, None, False))
        result = NEVER_STARTED if call is None else call.result()
        if request is not None and not result.is_error:
            if not checked:
                return ItemHelpers.tool_call_output_item(request, result.value)
            result = UNCHECKED
        return {"type": f"{item['type']}_output", "call_id": item["call_id"], **_fields(item["type"], result)}


def _fields(kind: str, result: Result) -> dict[str, Any]:
    value = result.value
    if kind == "shell_call" and isinstance(value, ShellResult):
        return {"output": normalize_shell_output_entries([serialize_shell_output(each) for each in value.output])}
    if kind == "shell_call":
        stdout, stderr = ("", result.text) if result.is_error else (result.text, "")
        outcome = {"type": "exit", "exit_code": int(result.is_error)}
        return {"output": [{"stdout": stdout, "stderr": stderr, "outcome": outcome}]}
    if kind == "apply_patch_call" and isinstance(value, ApplyPatchResult):
        return {"status": value.status or "completed", "output": value.output}
    if kind == "apply_patch_call":
        return {"status": "failed" if result.is_error else "completed", "output": result.text}
    return {"output": result.text}


def _ended_by_itself(streamed: RunResultStreaming) -> bool:
    task = streamed.run_loop_task
    ended = task is not None and task.done() and not task.cancelled() and task.exception() is None
    return ended and streamed._cancel_mode != "immediate"


_SLACK = 256
"""More items than one reply has."""


def _key(item: Any) -> tuple[str | None, str | None]:
    return part(item, "type"), part(item, "call_id")
