"""Conversations and replies in a form that belongs to no provider."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Call:
    """A tool call. Without an `id` it gets a new one. `arguments` given as text goes out as it is, JSON or not."""

    name: str
    arguments: dict[str, Any] | str = field(default_factory=dict)
    id: str | None = None

    @property
    def json(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments)

    @property
    def halves(self) -> tuple[str, str]:
        middle = len(self.json) // 2
        return self.json[:middle], self.json[middle:]

    @classmethod
    def from_json(cls, name: str, arguments: str, call_id: str) -> Call:
        try:
            return cls(name, json.loads(arguments), call_id)
        except ValueError:
            return cls(name, arguments, call_id)


@dataclass(frozen=True)
class Message:
    """Each tool result is a message of its own."""

    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str | None = None
    is_error: bool = False
    """Only Anthropic's format marks a result as an error."""


@dataclass(frozen=True)
class Reply:
    text: str = ""
    calls: Sequence[Call] = ()
    _: KW_ONLY
    input_tokens: int = 10
    output_tokens: int = 5
    stall: Literal["before", "text", "tool_call"] | None = None
    """Where it waits for a release: before any byte, after the first word, or halfway through the first call's
    arguments. A reply that isn't streamed waits before any byte."""
    delay: float = 0.0
    """Seconds before a plain reply, or before each word and each half of a call in a stream."""
    cut_off: bool = False
    """It ends as one does that has run out of tokens."""
    status: int = 200
    """Any other status makes it an error, with `text` as the message."""

    def __post_init__(self) -> None:
        possible = (None, "before", "text" if self.text else None, "tool_call" if self.calls else None)
        if self.stall not in possible:
            raise ValueError(f"This reply can't stall at {self.stall!r}. Use 'before', or a part that it has.")

    @property
    def words(self) -> list[str]:
        return re.findall(r"\s*\S+|\s+", self.text)

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens


ShortReply = Reply | str | Call | Sequence[Call]
Script = Iterable[ShortReply] | Callable[[list[Message]], ShortReply]


def as_reply(short: ShortReply) -> Reply:
    if isinstance(short, Reply):
        return short
    if isinstance(short, str):
        return Reply(short)
    return Reply(calls=[short] if isinstance(short, Call) else short)


Api = Literal["chat", "responses", "anthropic", "gemini"]


@dataclass
class Request:
    api: Api
    body: dict[str, Any] = field(repr=False)
    model: str
    stream: bool
    history: list[Message] = field(default_factory=list)
    tools: list[str] = field(default_factory=list)
    error: str | None = None
    """Why it was rejected."""
    hung_up: bool = False


class Rejected(Exception):
    """The request gets a 400."""


def text_of(content: Any) -> str:
    """Content is text, or a list of parts of which some have text."""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content or ())


def join_turns(messages: Iterable[Message]) -> list[Message]:
    """Makes one message of each run of the assistant's parts."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1].role == message.role == "assistant":
            joined[-1] = Message("assistant", joined[-1].text + message.text, joined[-1].calls + message.calls)
        else:
            joined.append(message)
    return joined


def check_history(history: Sequence[Message]) -> None:
    """Every tool call has exactly one result, directly after the message that made it."""
    unanswered: Counter[str | None] = Counter()
    for message in (*history, Message("user")):
        if message.role == "tool":
            if not unanswered[message.call_id]:
                raise Rejected(f"The tool result for {message.call_id!r} answers no open call directly before it.")
            unanswered[message.call_id] -= 1
        elif +unanswered:
            raise Rejected(f"These tool calls have no result directly after them: {list(+unanswered)}.")
        else:
            unanswered = Counter(call.id for call in message.calls)


Event = tuple[Literal["text", "tool_call"] | None, str]
"""What a server-sent event carries a piece of, and the event."""


def sse(data: dict[str, Any], *, named: bool = False) -> str:
    return (f"event: {data['type']}\n" if named else "") + f"data: {json.dumps(data)}\n\n"
