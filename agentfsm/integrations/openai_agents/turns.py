"""The turns of one call of the SDK's runner. The SDK erases a turn that is cut short, so this saves it."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

from agents import (
    ApplyPatchResult,
    ItemHelpers,
    MaxTurnsExceeded,
    ModelResponse,
    RunResultStreaming,
    Session,
    ShellResult,
    Usage,
    UserError,
)
from openai.types.responses import ResponseFunctionToolCall

from agentfsm.integrations.core import Answered, Asked, Call, Invocation, Policy, Result, as_text
from agentfsm.integrations.core.loop import part
from agentfsm.integrations.openai_agents import private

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


class Turns(Invocation):
    def __init__(self, policy: Policy, session: Session | None, *, nested: bool) -> None:
        super().__init__(policy, _trigger, nested=nested)
        self._session = session
        self._input: Sequence[Any] = ()
        self._output: Sequence[Any] = ()
        """That of the turn's model call, once it is whole."""
        self._requests: dict[str | None, ResponseFunctionToolCall | None] = {}
        """The calls that the turn has begun. Only a function's comes with its request."""
        self._streamed: RunResultStreaming | None = None
        self._has_returned = False
        self._mending: asyncio.Task[None] | None = None

    def asking(self, input: Any) -> None:
        """The SDK has saved the turn before."""
        self._input = [{"role": "user", "content": input}] if isinstance(input, str) else input
        self._output, self._requests = (), {}

    def replied(self, output: Sequence[Any]) -> None:
        self._output = output

    def streams_as(self, result: RunResultStreaming) -> None:
        self._streamed = result

    def returned(self) -> None:
        self._has_returned = True

    def call(
        self,
        policy: Policy,
        name: str,
        call_id: str | None,
        request: ResponseFunctionToolCall | None = None,
        *,
        checked: bool = False,
        timeout_message: str | None = None,
    ) -> Call:
        self._requests[call_id] = request
        item = request or next((item for item in self._output if part(item, "call_id") == call_id), None)
        history = partial(_exchanges, self._input, timeout_message)
        return self.begin(_asked(item)._replace(id=call_id), history, name=name, checked=checked, policy=policy)

    async def chosen(self, trigger: str, call_id: str, request: ResponseFunctionToolCall | None) -> Result:
        self._requests[call_id] = request
        return await self.choose(call_id, trigger)

    @property
    def ended_by_itself(self) -> bool:
        if self._streamed is None:
            return self._has_returned
        task = self._streamed.run_loop_task
        ended = task is not None and task.done() and not task.cancelled() and task.exception() is None
        return ended and not private.was_cancelled(self._streamed)

    async def mend(self) -> None:
        """Happens once, and goes on if its caller is cancelled."""
        if self._mending is None and not self.ended_by_itself:
            self._mending = asyncio.create_task(self._mend())
        if self._mending is not None:
            await asyncio.shield(self._mending)

    async def _mend(self) -> None:
        await self.settle(None if self._streamed is None else self._streamed.run_loop_task)
        if self.ended_by_itself:
            return
        self.fail()
        turn = self._turn()
        hosted = {item["call_id"] for item in turn if item.get("type") in _OUTPUTS}
        turn += [self._answer(item) for item in turn if item.get("type") in _CALLS and item["call_id"] not in hosted]
        if self._input:
            self.keep_history([*self._input, *turn])
        if self._session is not None and turn:
            await _save(turn, self._input, self._session)

    def _turn(self) -> list[Any]:
        """A turn that goes on after an approval has calls but no reply. A final reply may still face a guardrail."""
        if not self._requests:
            return [{"role": "assistant", "content": text}] if (text := self.cut_off_text()) else []
        replied = {part(item, "call_id") for item in self._output}
        others = [request for id, request in self._requests.items() if request and id not in replied]
        return ModelResponse([*self._output, *others], Usage(), None).to_input_items()

    def _answer(self, item: Any) -> Any:
        request, result = self._requests.get(item["call_id"]), self.result(item["call_id"])
        if request is not None and not result.is_error:
            return ItemHelpers.tool_call_output_item(request, result.value)
        caller = {"caller": item["caller"]} if item.get("caller") else {}
        return {"type": f"{item['type']}_output", "call_id": item["call_id"], **caller, **_fields(item["type"], result)}


def _trigger(error: BaseException) -> str | None:
    return "max_turns" if isinstance(error, MaxTurnsExceeded) else None


async def _save(turn: list[Any], earlier: Sequence[Any], session: Session) -> None:
    """After a tool's error, or to ask for approval, the SDK has saved a part of the turn."""
    latest = await session.get_items(limit=len(turn) + _SLACK)
    # Models reuse ids, so the items of earlier turns must not pass for this one's.
    stored = Counter(map(_key, latest)) - Counter(map(_key, earlier[-len(latest) :]))
    if any(_key(item) in stored for item in turn if "call_id" in item):
        turn = [item for item in turn if "call_id" in item]
    if missing := [item for item in turn if "call_id" not in item or _key(item) not in stored]:
        await session.add_items(missing)


def _exchanges(items: Sequence[Any], timeout_message: str | None) -> Iterator[Asked | Answered]:
    for item in items:
        if part(item, "type") in _CALLS:
            yield _asked(item)
        elif part(item, "type") in _OUTPUTS:
            output = part(item, "output")
            shown = part(output[0], "stderr") if output and part(item, "type") == "shell_call_output" else output
            yield Answered(part(item, "call_id"), shown, output == timeout_message)


def _asked(call: Any) -> Asked:
    """The same for the SDK's object and for its copy in a history."""
    action, operation = part(call, "action"), part(call, "operation")
    if action is not None:
        given = part(action, "commands") or part(action, "command")
    elif operation is not None:
        given = [part(operation, name) for name in ("type", "path", "diff")]
    else:
        given = part(call, "arguments") or part(call, "input")
    return Asked(part(call, "call_id"), f"{part(call, 'namespace')}.{part(call, 'name')}", given)


def _fields(kind: str, result: Result) -> dict[str, Any]:
    value = result.value
    if kind == "shell_call" and isinstance(value, ShellResult):
        return {"output": private.shell_output(value.output)}
    if kind == "shell_call":
        stdout, stderr = ("", result.flagged) if result.is_error else (result.text, "")
        outcome = {"type": "exit", "exit_code": int(result.is_error)}
        return {"output": [{"stdout": stdout, "stderr": stderr, "outcome": outcome}]}
    if kind == "apply_patch_call" and isinstance(value, ApplyPatchResult):
        return {"status": value.status or "completed", "output": value.output}
    if kind == "apply_patch_call":
        return {"status": "failed" if result.is_error else "completed", "output": as_text(result.flagged)}
    return {"output": as_text(result.flagged)}


_SLACK = 256
"""More items than one reply has."""


def _key(item: Any) -> tuple[str | None, str | None]:
    return part(item, "type"), part(item, "call_id")
