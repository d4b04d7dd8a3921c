"""The routes. A cookie stands in for a login, and says who owns a conversation."""

import secrets
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

import agentfsm as fsm
from agentfsm import diagram
from agentfsm.integrations.ag_ui import Endpoint
from examples.chat_server.agent import agent, find_refund

HERE = Path(__file__).parent
PAGE = (HERE / "page.html").read_text("utf-8").replace("<!-- diagram -->", diagram.to_svg(fsm.RUN))
THREAD = "support"

runs = fsm.Supervisor()
store = fsm.open_store(":memory:")
# The page is drawn from /thread, so a run needs no open connection, and outlives a reload.
chat = Endpoint(runs, agent, store=store, on_disconnect="detach", max_turns=8, grace=2, pause_after=1)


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
    owner = visitor(request)
    return await chat.respond(request, partial(chat.thread, THREAD, owner=owner), owner=owner)


async def stop(request: Request) -> Response:
    return await chat.stop(request, owner=visitor(request))


async def thread(request: Request) -> Response:
    return JSONResponse(await chat.thread(THREAD, owner=visitor(request)), headers={"Cache-Control": "no-store"})


async def check(request: Request) -> Response:
    """The verdict is the payment service's. The visitor only asks for it."""
    wanted = chat.conversation(visitor(request), THREAD), request.path_params["key"]
    effect = next((e for e in fsm.uncertain(store) if (e.conversation, e.idempotency_key) == wanted), None)
    if effect is None:
        raise HTTPException(404, "This refund is no longer in doubt.")
    if (verdict := await find_refund(effect)) is None:
        raise HTTPException(503, "The payment service can't tell yet. Try again soon.")
    fsm.resolve(effect.idempotency_key, verdict, store, by="payment service")
    return Response(status_code=204)


app = Starlette(
    routes=[
        Route("/", page),
        Mount("/static", StaticFiles(directory=HERE / "static")),
        Route("/agent", respond, methods=["POST"]),
        Route("/stop", stop, methods=["POST"]),
        Route("/thread", thread),
        Route("/uncertain/{key}/check", check, methods=["POST"]),
    ],
    middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])],
    lifespan=lifespan,
)
