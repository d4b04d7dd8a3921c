"""A FastAPI application around a real openai client. `python -m tests.serving.shop` serves it until a signal."""

import socket
import sys
from contextlib import asynccontextmanager
from typing import Annotated

import httpx
import openai
import uvicorn
from fastapi import FastAPI, Header, Request

import agentfsm as fsm
from agentfsm.integrations.ag_ui import Endpoint, client_tool
from agentfsm.integrations.openai import Tools


def shop_agent(model_url, payments_url):
    no_proxy = openai.DefaultAsyncHttpxClient(trust_env=False)
    client = openai.AsyncOpenAI(base_url=model_url, api_key="none", http_client=no_proxy, max_retries=0)
    payments = httpx.AsyncClient(base_url=payments_url, timeout=None, trust_env=False)
    ask = fsm.model(client.chat.completions.stream)

    @fsm.read
    async def find_order(order_id):
        return (await payments.get(f"/orders/{order_id}")).json()

    @fsm.write(approve=lambda cents: cents > 100)
    async def refund(order_id, cents):
        return (await payments.post("/refunds", json={"order_id": order_id, "cents": cents})).json()["id"]

    async def agent(request, user):
        tools = Tools([find_order, refund, *(fsm.read(client_tool(tool.name)) for tool in request.tools or ())])
        fields = {"role", "content", "tool_calls", "tool_call_id"}
        messages = [message.model_dump(include=fields, exclude_none=True) for message in request.messages]
        await tools.run_pending(messages)
        while True:
            async with ask(model=user, messages=messages, stream_options={"include_usage": True}) as stream:
                async for _ in stream:
                    pass
                reply = await stream.get_final_completion()
            messages.append(reply.choices[0].message)
            if not await tools.run(reply, messages):
                return reply.choices[0].message.content

    return agent


def application(agent, runs, **options):
    @asynccontextmanager
    async def lifespan(app):
        async with runs:
            yield

    app = FastAPI(lifespan=lifespan)
    app.state.chat = Endpoint(runs, agent, **options)

    @app.post("/agent")
    async def respond(request: Request, user: Annotated[str, Header()]):
        return await app.state.chat.respond(request, user, owner=user)

    @app.post("/stop")
    async def stop(request: Request, user: Annotated[str, Header()]):
        return await app.state.chat.stop(request, owner=user)

    return app


def listening():
    listener = socket.create_server(("127.0.0.1", 0))
    return listener, f"http://127.0.0.1:{listener.getsockname()[1]}"


if __name__ == "__main__":
    model_url, payments_url, path = sys.argv[1:]
    app = application(shop_agent(model_url, payments_url), fsm.Supervisor(), store=fsm.open_store(path), grace=2)
    listener, url = listening()
    print(url, flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
