"""A scripted model behind the HTTP APIs of OpenAI, Anthropic and Gemini."""

import itertools
import re
import traceback
from dataclasses import replace
from types import ModuleType

from . import anthropic_messages, gemini, openai_chat, openai_responses
from .script import Api, Message, Rejected, Reply, Request, Script, ShortReply, as_reply, check_history
from .server import Exchange, Server

_FORMATS = {"chat": openai_chat, "responses": openai_responses, "anthropic": anthropic_messages, "gemini": gemini}
_ROUTES: dict[str, Api] = {"/chat/completions": "chat", "/responses": "responses", "/messages": "anthropic"}


class ScriptedModel(Server):
    """A list of replies is played in order, one for each valid request. A function is given each request's history."""

    def __init__(self, script: Script = ()) -> None:
        self.requests: list[Request] = []
        self._numbers = itertools.count(1)
        self._call_numbers = itertools.count(1)
        self._responses: dict[str, list[Message]] = {}
        self.play(script)
        super().__init__()
        self.openai_url = f"{self.url}/v1"

    def play(self, script: Script) -> None:
        """Replaces the script."""
        self._script = script if callable(script) else iter(script)

    @property
    def rejected(self) -> list[str]:
        """Why each rejected request was rejected."""
        return [request.error for request in self.requests if request.error]

    def answer(self, exchange: Exchange) -> None:
        request = _request(exchange)
        if request is None:
            exchange.send_json(404, openai_chat.error(404, f"There is no {exchange.route}."))
            return
        wire, reply_id = _FORMATS[request.api], f"resp_{next(self._numbers)}"
        try:
            self._read(wire, request)
            reply = self._next_reply(request.history)
            if request.api == "responses":
                self._responses[reply_id] = [*request.history, Message("assistant", reply.text, tuple(reply.calls))]
        except Rejected as rejection:
            request.error = str(rejection)
            reply = Reply(request.error, status=400)
        self.requests.append(request)
        self.arrived.fire()
        try:
            self._send(exchange, wire, request, reply, reply_id)
        except ConnectionError:
            request.hung_up = not self.closed
            raise

    def _read(self, wire: ModuleType, request: Request) -> None:
        try:
            request.history, request.tools = wire.history(request.body), wire.tools(request.body)
        except (KeyError, TypeError, AttributeError) as error:
            raise Rejected(f"The request is malformed: {error!r}") from error
        if previous := request.body.get("previous_response_id"):
            if previous not in self._responses:
                raise Rejected(f"There is no response {previous!r}.")
            system = [message for message in request.history if message.role == "system"]
            whole = (*self._responses[previous], *request.history)
            request.history = system + [message for message in whole if message.role != "system"]
        check_history(request.history)

    def _next_reply(self, history: list[Message]) -> Reply:
        short: ShortReply | None
        if callable(self._script):
            try:
                short = self._script(history)
            except Exception as error:
                raise Rejected(f"The script raised an error:\n{traceback.format_exc()}") from error
        else:
            with self.lock:
                short = next(self._script, None)
        if short is None:
            raise Rejected("The script has no reply left.")
        reply = as_reply(short)
        calls = [call if call.id else replace(call, id=f"call_{next(self._call_numbers)}") for call in reply.calls]
        return replace(reply, calls=calls)

    def _send(self, exchange: Exchange, wire: ModuleType, request: Request, reply: Reply, reply_id: str) -> None:
        streamed, stall = request.stream and reply.status == 200, reply.stall
        if stall == "before" or (stall and not streamed):
            self.stall(exchange)
        if not streamed:
            if reply.delay:
                exchange.hold(reply.delay)
            body = wire.plain(request, reply, reply_id) if reply.status == 200 else wire.error(reply.status, reply.text)
            exchange.send_json(reply.status, body)
            return
        exchange.begin_stream()
        for part, event in wire.stream(request, reply, reply_id):
            if part and reply.delay:
                exchange.hold(reply.delay)
            exchange.send_chunk(event)
            if part and part == stall:
                stall = None
                self.stall(exchange)
        exchange.send_chunk("")


def _request(exchange: Exchange) -> Request | None:
    body = exchange.body
    if match := re.search(r"/models/(.+):(generateContent|streamGenerateContent)$", exchange.route):
        return Request("gemini", body, match[1], match[2] == "streamGenerateContent")
    for ending, api in _ROUTES.items():
        if exchange.route.endswith(ending):
            return Request(api, body, body.get("model", ""), bool(body.get("stream")))
    return None
