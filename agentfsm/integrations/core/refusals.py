"""The one table, for every integration, of the errors with which a tool turns a call down.

Such an error says that nothing was applied. Any other leaves a write uncertain.
"""

import socket

from agentfsm import NotApplied, StepError

Errors = tuple[type[BaseException], ...]


class ErrorResult(StepError):
    """A remote tool has answered with an error of its own, as with MCP's `isError`."""


_UNDECIDED = (408, 409)
"""The request timed out, or an earlier one with its key is still running."""

# Other packages' errors are listed by package and name, so that none of them has to be installed.
_ERROR_RESULTS = {"fastmcp.ToolError"}
_NEVER_CONNECTED = {
    *(f"{package}.ConnectError" for package in ("httpx", "httpx2", "httpcore", "httpcore2")),
    "aiohttp.ClientConnectorError",
    "urllib3.NewConnectionError",
}
_CARRIERS = {"builtins.OSError", "requests.ConnectionError", "urllib.URLError", "urllib3.MaxRetryError"}
"""Clients raise these over the real error, so they are judged by that."""


def turns_down(error: BaseException, signals: Errors, *, declared: bool, handling: BaseException | None) -> bool:
    """`signals` are the framework's ways to answer the model, and what the user has given as `not_applied`.

    Every error in the chain must qualify: "try again", raised over a lost reply, says nothing about the write. The
    chain ends at `handling`, the error that was being handled when the tool was called.
    """
    return all(
        isinstance(each, (NotApplied, *signals)) or (not declared and _is_ordinary_refusal(each))
        for each in _chain(error, handling)
    )


def is_decline(status: int) -> bool:
    """Whether an HTTP status says that the request was turned down."""
    return 400 <= status < 500 and status not in _UNDECIDED


def _is_ordinary_refusal(error: BaseException) -> bool:
    if (status := _http_status(error)) is not None:
        return is_decline(status)
    if type(error) is ValueError or isinstance(error, ErrorResult | ConnectionRefusedError | socket.gaierror):
        return True
    names = [f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(error).__mro__]
    if names[0] in _CARRIERS or isinstance(error, ExceptionGroup):
        return bool(_beneath(error))
    return any(name in _NEVER_CONNECTED or name in _ERROR_RESULTS for name in names)


def _http_status(error: BaseException) -> int | None:
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status", "http_status"):
            if isinstance(status := getattr(holder, name, None), int) and 100 <= status < 600:
                return status
    return None


def _chain(error: BaseException, end: BaseException | None) -> list[BaseException]:
    chain = [error]
    for link in chain:
        chain += [each for each in _beneath(link) if not any(each is known for known in (*chain, end))]
    return chain


def _beneath(error: BaseException) -> list[BaseException]:
    """With the error that `from None` hides, since that is often written only to keep a traceback short."""
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return [each for each in (error.__cause__, error.__context__, *members) if each is not None]
