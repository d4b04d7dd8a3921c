"""What the error behind a framework's "try again" says about a write."""

from __future__ import annotations

from json import JSONDecodeError

from agentfsm import NotApplied

_UNDECIDED = (408, 409)
"""The request timed out, or an earlier one with its key is still running."""


def is_decline(status: int) -> bool:
    """Whether an HTTP status says that the request was turned down."""
    return 400 <= status < 500 and status not in _UNDECIDED


def leaves_doubt(error: BaseException) -> bool:
    """All errors do, but a service's decline and those that come of checking arguments."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(leaves_doubt, error.exceptions))
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status", "http_status"):
            if isinstance(status := getattr(holder, name, None), int) and 400 <= status < 600:
                return not is_decline(status)
    unreadable_reply = isinstance(error, JSONDecodeError | UnicodeError)
    return unreadable_reply or not isinstance(error, NotApplied | ValueError | LookupError)


def causes(error: BaseException) -> list[BaseException]:
    """With those that `from None` hides, since that is often written only to keep a traceback short."""
    found: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and (cause := cause.__cause__ or cause.__context__) is not None and cause not in found:
        found.append(cause)
    return found
