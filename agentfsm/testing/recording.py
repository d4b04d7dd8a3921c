"""A scripted model that follows a recorded conversation.

Its reply depends only on the history that it is given, as a real model's does. So one recording serves every trial, and
an agent that loses a result, to a stop or a crash, is asked to make that call again.
"""

import json
import re
from collections.abc import Callable, Iterable
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any

from attrs import evolve

from agentfsm.testing.messages import Call, Reply, conversations_in, exchanges

Done = Callable[[Call, str], bool]
"""Given a recorded call and the text of the result that it has now got."""

_TRIES = 5
_TOLD = re.compile(r"(with other arguments,)? has already been applied")
"""How `AlreadyApplied` tells of each earlier write."""
_END = Reply("The recording ends here.")


def read_recordings(path: str | PathLike[str], *, done: Done | None = None) -> list[Recording]:
    """One for each conversation in a file of JSON or JSON Lines."""
    recordings, where = [], str(path)
    try:
        conversations = conversations_in(Path(path))
        for number, messages in enumerate(conversations, 1):
            where = f"{path}, conversation {number}" if len(conversations) > 1 else where
            recordings.append(Recording(messages, done=done))
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    return recordings


class Recording:
    """Gives the recorded replies in order, and asks for a call again until `done` accepts its result."""

    def __init__(self, messages: Iterable[Any], *, done: Done | None = None) -> None:
        said = exchanges(messages)
        prompted = next((index for index, each in enumerate(said) if isinstance(each, str)), 0)
        self._replies = [each for each in said[prompted:] if isinstance(each, Reply)]  # Not a greeting.
        if not self._replies:
            raise ValueError("There is no reply of the model to replay. Give a conversation's messages, in order.")
        self._done = done or _holds_the_recorded_result
        self.calls = [call for reply in self._replies for call in reply.calls]
        """Each has its `id`, `name`, `arguments` and recorded `result`."""
        self.prompts = [
            each
            for index, (before, each) in enumerate(pairwise([_END, *said[:-1]]))
            if isinstance(each, str) and isinstance(before, Reply) and (not before.calls or index == prompted)
        ]
        """The user's messages that began a turn."""

    def reply(self, messages: Iterable[Any]) -> Reply:
        """What follows this history: its `text` and `calls`."""
        script = iter(self._replies)
        due, tries = next(script), 0
        for given in exchanges(messages):
            if not isinstance(given, Reply):
                continue
            left = self._left_to_do(due, given)
            if left is None:
                due, tries = next(script, _END), 0
                continue
            due, tries = left, tries + bool(given.calls)
            if tries == _TRIES and due.calls:
                raise AssertionError(_never_done(due.calls[0], given))
        # A provider refuses a history in which two calls have one id.
        return evolve(due, calls=tuple(evolve(c, id=f"{c.id}_{tries}") for c in due.calls)) if tries else due

    def openai_reply(self, messages: Iterable[Any], **options: Any) -> dict[str, Any]:
        """The body of a reply of OpenAI's Chat Completions API, for the body of a request."""
        reply = self._whole_reply(messages, options)
        message: dict[str, Any] = {"role": "assistant", "content": reply.text or None}
        if reply.calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _json(call)}}
                for call in reply.calls
            ]
        return {
            "id": "recorded",
            "object": "chat.completion",
            "created": 0,
            "model": "recorded",
            "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if reply.calls else "stop"}],
            "usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0},
        }

    def anthropic_reply(self, messages: Iterable[Any], **options: Any) -> dict[str, Any]:
        """The body of a reply of Anthropic's Messages API, for the body of a request."""
        reply = self._whole_reply(messages, options)
        text = [{"type": "text", "text": reply.text}] if reply.text else []
        calls = [{"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in reply.calls]
        return {
            "id": "recorded",
            "type": "message",
            "role": "assistant",
            "model": "recorded",
            "content": [*text, *calls],
            "stop_reason": "tool_use" if calls else "end_turn",
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }

    def _whole_reply(self, messages: Iterable[Any], options: dict[str, Any]) -> Reply:
        if options.get("stream"):
            raise ValueError("A recording gives whole replies. Turn streaming off in this test.")
        return self.reply(messages)

    def _left_to_do(self, due: Reply, given: Reply) -> Reply | None:
        if not due.calls:
            return None if not given.calls and given.text.strip() == due.text.strip() else due
        left = list(due.calls)
        for made in given.calls:
            for call in left:
                same = (call.name, call.arguments) == (made.name, made.arguments)
                if same and made.result is not None and self._is_done(call, made.result):
                    left.remove(call)
                    break
        return Reply(calls=tuple(left)) if left else None

    def _is_done(self, call: Call, result: str) -> bool:
        if result != call.result and (told := _TOLD.findall(result)):
            return not all(told)
        return self._done(call, result)


def _holds_the_recorded_result(call: Call, result: str) -> bool:
    """By its words, since a framework may quote it or wrap it."""
    if call.result is None:
        return True
    recorded, found = _words(call.result), _words(result)
    return f" {recorded} " in f" {found} " if recorded else not found


def _words(text: str) -> str:
    unescaped = re.sub(r"\\+u([0-9a-fA-F]{4})|\\+[nrt]", lambda m: chr(int(m[1] or "20", 16)), text)
    return " ".join(word for word in re.findall(r"\w+", unescaped.lower()) if word not in ("null", "none"))


def _json(call: Call) -> str:
    return call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments, ensure_ascii=False)


def _never_done(call: Call, given: Reply) -> str:
    result = next((made.result for made in given.calls if made.name == call.name), None)
    return (
        f"{call.name} was called {_TRIES} times, and never gave the recorded result, {call.result!r:.200}. It gave "
        f"{result!r:.200}. If its results vary, say which will do: done=lambda call, result: ..."
    )
