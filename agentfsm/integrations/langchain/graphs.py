"""Follows each call of a graph.

Middleware is not told when a graph raises, nor what the middleware around it makes of a result, and an agent that a
tool calls may have none of ours. So three of the framework's classes are intercepted. They act only for a guard.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.channels import LastValue
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

from agentfsm.extension import StepKind, active_step
from agentfsm.integrations.core import Policy
from agentfsm.integrations.core.seams import Method, intercept, setting
from agentfsm.integrations.langchain import private
from agentfsm.integrations.langchain.requests import ChatRequest
from agentfsm.integrations.langchain.threads import Thread


class _Guard(Protocol):
    def wrap_model_call(self, request: Any, handler: Any) -> Any: ...
    def wrap_tool_call(self, request: Any, handler: Any) -> Any: ...
    async def awrap_model_call(self, request: Any, handler: Any) -> Any: ...
    async def awrap_tool_call(self, request: Any, handler: Any) -> Any: ...


class _GraphCall:
    def __init__(self, graph: Pregel[Any, Any, Any, Any], *, sync: bool) -> None:
        self.lent = _LENT.get()
        """The guard of the tool that has called this graph, if one has."""
        self._sync = sync
        self._appends = not isinstance(graph.channels.get("messages"), LastValue | None)
        self._threads: dict[None, Thread] = {}

    @property
    def thread(self) -> Thread | None:
        """There is one once a guard has been used."""
        return self._threads.get(None)

    def thread_for(self, policy: Policy) -> Thread:
        if self.thread is None:
            new = Thread(policy, var_child_runnable_config.get(), appends=self._appends)
            if self._threads.setdefault(None, new) is new:  # The nodes of a sync graph race on their threads.
                new.run.on_dispose(new.dispose_sync if self._sync else new.dispose)
        return self._threads[None]


_GRAPH: ContextVar[_GraphCall | None] = ContextVar("agentfsm.graph", default=None)
_LENT: ContextVar[_Guard | None] = ContextVar("agentfsm.guard", default=None)
_MIDDLEWARE: ContextVar[list[object] | None] = ContextVar("agentfsm.middleware", default=None)


def follow_graphs() -> None:
    intercept(Pregel, "stream", _stream)
    intercept(Pregel, "astream", _AsyncStream)
    intercept(ToolNode, private.RUN_ONE, _run_one)
    intercept(ToolNode, private.ARUN_ONE, _arun_one)
    intercept(BaseChatModel, "invoke", partial(_ask, "wrap_model_call"))
    intercept(BaseChatModel, "ainvoke", partial(_ask, "awrap_model_call"))


def current_thread(policy: Policy) -> Thread:
    graph = _GRAPH.get()
    return Thread(policy, None, appends=False) if graph is None else graph.thread_for(policy)


def has_other_middleware(guard: object) -> bool:
    """For the tool call that is being served."""
    return any(middleware is not guard for middleware in _MIDDLEWARE.get() or ())


@contextmanager
def lending(guard: _Guard) -> Iterator[None]:
    """Around a tool, whose own code is no node of the graph that called it."""
    with setting(_LENT, guard), setting(_GRAPH, None):
        yield


def _stream(stream: Method, graph: Any, /, *args: Any, **options: Any) -> Generator[Any]:
    call = _GraphCall(graph, sync=True)
    try:
        with closing(stream(graph, *args, **options)) as chunks:
            while True:
                with setting(_GRAPH, call):
                    chunk = next(chunks)
                yield chunk
    except BaseException as end:
        if call.thread is not None:
            call.thread.end_sync(end)
        if not isinstance(end, StopIteration):
            raise


class _AsyncStream(AsyncGenerator[Any, Any]):
    """No generator of its own: a loop that shuts down would close that and the graph's at the same time."""

    def __init__(self, astream: Method, graph: Any, /, *args: Any, **options: Any) -> None:
        self._call = _GraphCall(graph, sync=False)
        self._chunks = astream(graph, *args, **options)

    async def asend(self, value: Any) -> Any:
        return await self._advance(self._chunks.asend(value))

    async def athrow(self, *error: Any) -> Any:
        return await self._advance(self._chunks.athrow(*error))

    async def aclose(self) -> None:
        await self._advance(self._chunks.aclose())
        await self._end(GeneratorExit())

    async def _advance(self, advance: Awaitable[Any]) -> Any:
        try:
            with setting(_GRAPH, self._call):
                return await advance
        except BaseException as end:
            await self._end(end)
            raise

    async def _end(self, end: BaseException) -> None:
        if self._call.thread is not None:
            await self._call.thread.end(end)


def _run_one(run_one: Method, node: ToolNode, call: Any, *args: Any) -> Any:
    with setting(_MIDDLEWARE, private.middleware_of(node)):
        return _noted(call, run_one(_guarded(node), call, *args))


async def _arun_one(run_one: Method, node: ToolNode, call: Any, *args: Any) -> Any:
    with setting(_MIDDLEWARE, private.middleware_of(node)):
        return _noted(call, await run_one(_guarded(node), call, *args))


def _guarded(node: ToolNode) -> ToolNode:
    if (graph := _GRAPH.get()) is None or (guard := graph.lent) is None:
        return node
    return private.with_innermost(node, _unless_guarded(guard.wrap_tool_call), _unless_guarded(guard.awrap_tool_call))


def _unless_guarded(wrap: Callable[..., Any]) -> Callable[..., Any]:
    """A guard of the agent's own has lent itself by now, which leaves no graph current."""
    return lambda request, handler: handler(request) if _GRAPH.get() is None else wrap(request, handler)


def _noted(call: Any, output: Any) -> Any:
    if (graph := _GRAPH.get()) is not None and graph.thread is not None:
        graph.thread.answered_with(call, output)
    return output


def _ask(wrap: str, invoke: Method, chat: BaseChatModel, /, input: Any, *args: Any, **options: Any) -> Any:
    graph, step = _GRAPH.get(), active_step()
    if graph is None or graph.lent is None or (step is not None and step.kind is StepKind.MODEL):
        return invoke(chat, input, *args, **options)
    return getattr(graph.lent, wrap)(
        ChatRequest(chat, input, options), lambda r: invoke(chat, r.input, *args, **r.options)
    )
