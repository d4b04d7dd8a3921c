from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.genai import types

from agentfsm.integrations.google_adk import Guard
from benchmarks.tau.agents import answered, called, said
from benchmarks.tau.trial import scripted_reply

TITLE = "Google ADK"
SESSION = {"user_id": "user", "session_id": "chat"}


def as_openai(role, part):
    if call := part.function_call:
        return called(call.id, call.name, call.args)
    if result := part.function_response:
        return answered(result.id, result.response.get("result", result.response.get("error")))
    return said("user" if role == "user" else "assistant", part.text)


class Scripted(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        reply = scripted_reply([as_openai(each.role, part) for each in llm_request.contents for part in each.parts])
        calls = [types.FunctionCall(id=call.id, name=call.name, args=call.arguments) for call in reply.calls]
        parts = [types.Part(function_call=call) for call in calls] or [types.Part(text=reply.text)]
        yield LlmResponse(content=types.Content(role="model", parts=parts))


def build(functions, declarations):
    agent = LlmAgent(name="airline", model=Scripted(model="scripted"), tools=functions)
    return App(name="airline", root_agent=agent, plugins=[] if declarations is None else [Guard(**declarations)])


class Chat:
    def __init__(self, app):
        self._sessions = InMemorySessionService()
        self._runner = Runner(app=app, session_service=self._sessions, auto_create_session=True)

    async def turn(self, prompt):
        message = types.Content(role="user", parts=[types.Part(text=prompt)])
        async for _ in self._runner.run_async(**SESSION, new_message=message):
            pass

    def _events(self):
        session = self._sessions.sessions.get("airline", {}).get("user", {}).get("chat")
        return session.events if session else []

    async def save(self):
        return len(self._events())

    async def restore(self, saved):
        del self._events()[saved:]
