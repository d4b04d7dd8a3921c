import asyncio
import uuid

from google.adk.agents import LlmAgent
from google.adk.agents.run_config import ToolThreadPoolConfig
from google.adk.apps import App
from google.adk.models import BaseLlm, LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.genai import types

from agentfsm.integrations.google_adk import Guard
from tests.integrations.adapters.google_adk import Agent as Guarded

TITLE = "Google ADK"
PACKAGES = ("google-adk",)
BEST = "a session service, an `abort_signal`, and a thread pool for sync tools. It has no timeout for a tool."


class Alone(Guarded):
    def __init__(self, model, tools, /, *, tool_timeout=None):
        super().__init__(model, tools, stream=False, guarded=False)
        self.options = {"tool_thread_pool_config": ToolThreadPoolConfig()}

    async def turn(self, prompt):
        self.abort = asyncio.Event()
        return await super().turn(prompt, abort_signal=self.abort)

    def cancel(self, task):
        self.abort.set()


class Scripted(BaseLlm):
    turns: int

    async def generate_content_async(self, llm_request, stream=False):
        turn = len(llm_request.contents) // 2 + 1
        call = types.Part.from_function_call(name="tool", args={"number": turn})
        yield LlmResponse(
            content=types.Content(role="model", parts=[call if turn < self.turns else types.Part(text="done")]),
            usage_metadata=types.GenerateContentResponseUsageMetadata(prompt_token_count=1, candidates_token_count=1),
        )


def scripted(turns, **declarations):
    return _scripted(turns, [Guard(**declarations)] if declarations else [])


def with_empty_hooks(turns):
    return _scripted(turns, [BasePlugin("empty")])


def _scripted(turns, plugins):
    async def tool(number: int) -> int:
        return number

    agent = LlmAgent(name="agent", model=Scripted(model="scripted", turns=turns), tools=[tool])
    app = App(name="app", root_agent=agent, plugins=plugins)
    runner = Runner(app=app, session_service=InMemorySessionService(), auto_create_session=True)
    message = types.Content(role="user", parts=[types.Part(text="go")])

    async def run():
        return [e async for e in runner.run_async(user_id="user", session_id=uuid.uuid4().hex, new_message=message)]

    return run
