from google.adk.agents import LlmAgent, RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.apps import App
from google.adk.models import Gemini
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.genai import Client, types

from agentfsm.integrations.google_adk import Guard


class Agent:
    offers = True

    def __init__(self, model, tools, /, *, stream, guarded=True, hook=None, **declarations):
        self.options = {"streaming_mode": StreamingMode.SSE} if stream else {}
        self.history = []
        agent = LlmAgent(name="support", model=self.connect(model), tools=tools, after_tool_callback=hook)
        self.serve(agent, *[Guard(**declarations)] if guarded else [])

    @classmethod
    def alone(cls, *args, **options):
        return cls(*args, guarded=False, **options)

    @classmethod
    def redacting(cls, model, tools, redact, **options):
        async def hook(tool_response, **_):
            return {"result": await redact(str(tool_response))}

        return cls(model, tools, hook=hook, **options)

    def go_on_from(self, history):
        self.history = history

    def connect(self, model):
        unverified = {"verify": False}
        options = types.HttpOptions(base_url=model.url, client_args=unverified, async_client_args=unverified)
        self.client = Client(vertexai=False, api_key="none", http_options=options)
        return Gemini(model="gemini-scripted", client=self.client)

    def serve(self, agent, *plugins, **options):
        app = App(name="shop", root_agent=agent, plugins=list(plugins), **options)
        self.runner = Runner(app=app, session_service=InMemorySessionService(), auto_create_session=True)

    async def turn(self, prompt, **options):
        if self.history:
            service = self.runner.session_service = InMemorySessionService()
            session = await service.create_session(app_name="shop", user_id="customer", session_id="chat")
            while self.history:
                await service.append_event(session, self.history.pop(0))
        message = types.Content(role="user", parts=[types.Part(text=prompt) if isinstance(prompt, str) else prompt])
        events = self.runner.run_async(
            user_id="customer", session_id="chat", new_message=message, run_config=RunConfig(**self.options), **options
        )
        self.events = [event async for event in events]
        return "".join(part.text or "" for part in getattr(self.events[-1].content, "parts", ()))

    async def aclose(self):
        await self.runner.close()
        await self.client.aio.aclose()
        self.client.close()
