"""The routes. A cookie stands in for a login, and says who owns a conversation."""

import secrets
from contextlib import asynccontextmanager
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

import agentfsm as fsm
from agentfsm import diagram
from agentfsm.integrations.ag_ui import Endpoint
from examples.chat_server.agent import agent, find_refund

PAGE = Path(__file__).with_name("page.html").read_text("utf-8").replace("<!-- diagram -->", diagram.to_svg(fsm.RUN))
THREAD = "support"

runs = fsm.Supervisor()
chat = Endpoint(runs, agent, max_turns=8, grace=2)


@asynccontextmanager
async def lifespan(app: Starlette):
    async with runs:
        yield


def visitor(request: Request) -> str:
    if len(name := request.cookies.get("visitor", "")) != 32:
        raise HTTPException(401, "Open the page first.")
    return name


async def page(request: Request) -> Response:
    response = HTMLResponse(PAGE)
    if len(request.cookies.get("visitor", "")) != 32:
        response.set_cookie("visitor", secrets.token_hex(16), httponly=True, samesite="strict")
    return response


async def respond(request: Request) -> Response:
    return await chat.respond(request, owner=visitor(request))


async def stop(request: Request) -> Response:
    return await chat.stop(request, owner=visitor(request))


def doubts(request: Request) -> dict[str, fsm.Effect]:
    conversation = chat.conversation(visitor(request), THREAD)
    return {effect.idempotency_key: effect for effect in fsm.uncertain() if effect.conversation == conversation}


async def uncertain(request: Request) -> Response:
    return JSONResponse([{"key": key, "subject": effect.subject} for key, effect in doubts(request).items()])


async def check(request: Request) -> Response:
    """The verdict is the payment service's. The visitor only asks for it."""
    if (effect := doubts(request).get(request.path_params["key"])) is None:
        raise HTTPException(404, "This refund is no longer in doubt.")
    if (verdict := await find_refund(effect)) is None:
        raise HTTPException(503, "The payment service can't tell yet. Try again soon.")
    fsm.resolve(effect.idempotency_key, verdict, by="payment service")
    return JSONResponse(verdict.result if isinstance(verdict, fsm.Applied) else None)


app = Starlette(
    routes=[
        Route("/", page),
        Route("/agent", respond, methods=["POST"]),
        Route("/stop", stop, methods=["POST"]),
        Route("/uncertain", uncertain),
        Route("/uncertain/{key}/check", check, methods=["POST"]),
    ],
    middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])],
    lifespan=lifespan,
)
