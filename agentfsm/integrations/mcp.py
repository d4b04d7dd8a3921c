"""For an MCP client: the tools of its server become steps."""

import shlex
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, Self

import mcp
from jsonschema import SchemaError, ValidationError, validate
from mcp import Client, ClientSession, StdioServerParameters, types
from pydantic_core import to_jsonable_python
from referencing import Registry
from referencing.exceptions import Unresolvable

from agentfsm import NotApplied, current_step
from agentfsm.extension import is_unguarded
from agentfsm.integrations.core import ErrorResult, Policy, as_text
from agentfsm.integrations.core.content import as_content, shown
from agentfsm.integrations.core.policy import Annotations, NotAppliedErrors, Reads, Writes
from agentfsm.integrations.core.seams import setting

__all__ = ["IDEMPOTENCY_KEY", "GuardedClient", "ToolFailed", "guard"]

IDEMPOTENCY_KEY = "agentfsm/idempotency-key"
"""Where a server finds a write's key in the request's `_meta`."""


_SESSION_LOST: Any = getattr(mcp, "SessionNotFoundError", ())
"""Before version 2.4, the client reports an expired session like any other error."""

_REQUEST: ContextVar[Callable[[], Awaitable[Any]]] = ContextVar("agentfsm.mcp_call")
"""Reaches the step through its context, so that it is no part of what tells one call from another."""


class ToolFailed(ErrorResult):
    """The server answered with `isError`. That clears a declared write only if it is in `not_applied=`."""

    def __init__(self, result: types.CallToolResult) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return str(shown(_content(self.result)))


def guard(
    client: Client | ClientSession,
    /,
    *,
    trusted: bool = False,
    reads: Reads = (),
    writes: Writes = (),
    not_applied: NotAppliedErrors = (),
) -> GuardedClient:
    """Use what this returns in place of `client`. Only a `trusted` server's annotations count as declarations."""
    if not isinstance(client, Client | ClientSession):
        raise TypeError(f"guard takes an mcp.Client or an mcp.ClientSession, not {type(client).__name__}.")
    if not isinstance(trusted, bool):
        raise TypeError(f"trusted must be True or False, not {trusted!r}.")
    running = "await fsm.Run().execute(your_agent, ...)"
    policy = Policy("mcp.guard(client, {})", running, reads=reads, writes=writes, not_applied=not_applied)
    return GuardedClient(client, policy, trusted)


class GuardedClient:
    """All but `call_tool` is the client's own."""

    def __init__(self, client: Client | ClientSession, policy: Policy, trusted: bool) -> None:
        self._client, self._policy, self._trusted = client, policy, trusted

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    async def __aenter__(self) -> Self:
        await self._client.__aenter__()
        return self

    async def __aexit__(self, *error: Any) -> bool | None:
        return await self._client.__aexit__(*error)

    async def call_tool(self, name: str, arguments: dict[str, Any] | None = None, *args: Any, **options: Any) -> Any:
        """Returns a `CallToolResult`, or another result if the options allow one, as `allow_input_required` does."""
        if is_unguarded():
            return await self._client.call_tool(name, arguments, *args, **options)
        self._policy.run()
        # Listed each time, since a tool that was read-only may no longer be. A `Client` has a cache for it.
        if (tool := (await self._tools()).get(name)) is None:
            return _error(f"There is no tool called {name}.")
        try:
            step = self._step(tool, lambda _: self._send(tool, arguments, *args, **options))
            return _as_result(await step(**arguments or {}))
        except _TurnedDown as refusal:
            error = refusal.error
        except (ToolFailed, _InputRequired, Misfit) as failure:
            error = failure
        if isinstance(error, ToolFailed | _InputRequired):
            return error.result
        if isinstance(error, Misfit):
            return _error(str(error))
        raise error

    async def functions(self) -> dict[str, Callable[..., Awaitable[Any]]]:
        """Each tool as a step for `openai.Tools` and `anthropic.Tools`. It returns text, or blocks if any is binary."""

        async def send(tool: types.Tool, arguments: dict[str, Any]) -> Any:
            return _content(await self._send(tool, arguments))

        return {name: self._step(tool, partial(send, tool)) for name, tool in (await self._tools()).items()}

    async def _tools(self) -> dict[str, types.Tool]:
        tools: dict[str, types.Tool] = {}
        cursors: list[str | None] = [None]
        while True:
            if isinstance(self._client, Client):
                page = await self._client.list_tools(cursor=cursors[-1])
            else:
                page = await self._client.list_tools(params=types.PaginatedRequestParams(cursor=cursors[-1]))
            tools.update((tool.name, tool) for tool in page.tools)
            if page.next_cursor in cursors:
                self._policy.check_names(tools)
                return tools
            cursors.append(page.next_cursor)

    def _step(self, tool: types.Tool, send: Callable[[dict[str, Any]], Awaitable[Any]]) -> Callable[..., Any]:
        server, policy = self._client.server_info, self._policy
        origin = f"{server.name if server else ''} {_address(self._client)}"
        step = policy.step(tool.name, _request, origin=origin, **self._annotations(tool))
        defaults = _defaults(tool) if policy.has_rules(tool.name) else {}

        async def judged(arguments: dict[str, Any]) -> Any:
            try:
                return await send(arguments)
            except Exception as error:
                if self._is_write(tool) and policy.turns_down(tool.name, error, tool.name in policy.declared, None):
                    raise _TurnedDown(error) from error
                raise

        @wraps(step)
        async def function(**arguments: Any) -> Any:
            request: Callable[[], Awaitable[Any]] = partial(judged, arguments)
            with setting(_REQUEST, request):
                return await step(**{**defaults, **arguments})

        return function

    def _is_write(self, tool: types.Tool) -> bool:
        return self._policy.is_write(tool.name, read_only=self._annotations(tool)["read_only"])

    def _annotations(self, tool: types.Tool) -> Annotations:
        return declared_by(tool.annotations if self._trusted else None)

    async def _send(self, tool: types.Tool, arguments: dict[str, Any] | None, /, *args: Any, **options: Any) -> Any:
        is_write = self._is_write(tool)
        if is_write and not is_unguarded():
            check_arguments(tool.name, tool.input_schema, arguments or {})
            options = with_key(options)
        result: Any = await answer_of(self._client.call_tool(tool.name, arguments, *args, **options))
        if is_write and isinstance(result, types.InputRequiredResult):
            raise _InputRequired(result)
        return result


def _address(client: Client | ClientSession) -> str:
    """With its name, this tells a server's tools from another's. It must be the same in a later process."""
    server = client.server if isinstance(client, Client) else None
    if isinstance(server, StdioServerParameters):
        return shlex.join([server.command, *server.args])
    return server if isinstance(server, str) else ""


def _defaults(tool: types.Tool) -> dict[str, Any]:
    """Lets a rule name an argument that the model has left out."""
    properties = tool.input_schema.get("properties", {})
    return {name: schema.get("default") if isinstance(schema, dict) else None for name, schema in properties.items()}


async def _request(**_: Any) -> Any:
    return await _REQUEST.get()()


class Misfit(NotApplied):
    """The call was turned down before its tool ran."""


class _TurnedDown(NotApplied):
    """Tells the ledger of an error that, by the guard's declarations, shows that nothing was applied."""

    def __init__(self, error: Exception) -> None:
        super().__init__(str(error))
        self.error = error


class _InputRequired(NotApplied):
    """The server has asked a question in place of acting. The caller sends the write again, with the answer."""

    def __init__(self, result: types.InputRequiredResult) -> None:
        super().__init__("The server needs more input.")
        self.result = result


def check_arguments(name: str, schema: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
    """A server reports bad arguments just as it does a failure halfway, which would leave a write uncertain."""
    try:
        with suppress(SchemaError, Unresolvable):
            # As they will be sent, with a list for a tuple. An empty registry fetches no `$ref`.
            validate(to_jsonable_python(arguments, serialize_unknown=True), schema, registry=Registry())
    except ValidationError as error:
        raise Misfit(f"{name} was not called, as its arguments don't fit: {error.json_path}: {error.message}") from None


def with_key(options: dict[str, Any]) -> dict[str, Any]:
    return {**options, "meta": {**(options.get("meta") or {}), IDEMPOTENCY_KEY: current_step().idempotency_key}}


async def answer_of[Answer](request: Awaitable[Answer]) -> Answer:
    try:
        result = await request
    except _SESSION_LOST as error:
        # No error code proves as much: a tool may raise any of them halfway, and the client makes some up.
        raise Misfit(f"The server rejected the call: {error.message}") from error
    if isinstance(result, types.CallToolResult) and result.is_error:
        raise ToolFailed(result)
    return result


def declared_by(annotations: types.ToolAnnotations | None) -> Annotations:
    """`idempotentHint` is no key: a call that we have given up on could still land after a later one."""
    return {"read_only": bool(annotations and annotations.read_only_hint)}


def _as_result(value: Any) -> types.Result:
    """A lookup or a reviewer may give any value for a write's result."""
    if isinstance(value, types.Result):
        return value
    with suppress(ValueError):  # The ledger's copy of a whole result.
        return types.CallToolResult.model_validate(value)
    return types.CallToolResult(content=[types.TextContent(text=as_text(value))])


def _error(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)


def _content(result: types.CallToolResult) -> Any:
    blocks = [block.model_dump(mode="json", by_alias=True, exclude_none=True) for block in result.content]
    return as_content(blocks) if blocks else as_text(result.structured_content)
