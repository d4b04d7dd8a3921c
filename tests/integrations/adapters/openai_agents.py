import agents
from openai import AsyncOpenAI

from agentfsm.integrations import openai_agents

agents.set_tracing_disabled(True)
agents.set_trace_processors([])


class Agent:
    guards_inner_agents = offers = needs_unique_ids = True

    def __init__(self, model, tools, /, *, stream, guarded=True, guardrails=None, **declarations):
        self.client = AsyncOpenAI(base_url=model.openai_url, api_key="none", max_retries=0)
        self.model = agents.OpenAIResponsesModel("m", self.client)
        self.session = agents.SQLiteSession("chat")
        self.stream = stream
        self.history = None
        tools = [agents.function_tool(tool, tool_output_guardrails=guardrails) for tool in tools]
        agent = agents.Agent("Shop", model=self.model, tools=tools)
        self.agent = openai_agents.guard(agent, **declarations) if guarded else agent

    @classmethod
    def alone(cls, *args, **options):
        return cls(*args, guarded=False, **options)

    @classmethod
    def redacting(cls, model, tools, redact, **options):
        async def hook(data):
            return agents.ToolGuardrailFunctionOutput.reject_content(await redact(str(data.output)))

        return cls(model, tools, guardrails=[agents.tool_output_guardrail(hook)], **options)

    def go_on_from(self, history):
        self.history = history

    async def run(self, input, **options):
        if not self.stream:
            return await agents.Runner.run(self.agent, input, session=self.session, **options)
        self.result = agents.Runner.run_streamed(self.agent, input, session=self.session, **options)
        async for _ in self.result.stream_events():
            pass
        return self.result

    async def turn(self, prompt):
        if self.history is not None:
            await self.session.clear_session()
            await self.session.add_items(self.history)
            self.history = None
        return (await self.run(prompt)).final_output

    async def aclose(self):
        await self.client.close()
        self.session.close()
