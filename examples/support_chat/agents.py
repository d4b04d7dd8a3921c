"""One agent, three ways. Each gives a function that answers a message and keeps the chat's history."""

import inspect

from openai import AsyncOpenAI, omit

import agentfsm as fsm

PROMPT = "You help customers with refunds."


def plain_loop(client: AsyncOpenAI, functions: list):
    from agentfsm.integrations.openai import Tools

    ask, tools, messages = fsm.model(client.chat.completions.create, name="model"), Tools(functions), []
    schemas = [_schema(function) for function in functions]

    async def answer(message: str) -> str:
        messages.append({"role": "user", "content": message})
        while True:
            system = {"role": "system", "content": f"{PROMPT} {fsm.current_run().offer.instructions}"}
            reply = await ask(model="scripted", messages=[system, *messages], tools=tools.offered(schemas) or omit)
            messages.append(reply.choices[0].message)
            if not await tools.run(reply, messages):
                return reply.choices[0].message.content

    return answer


def _schema(function) -> dict:
    properties = {name: {"type": "string"} for name in inspect.signature(function).parameters}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    about = {"name": function.__name__, "description": function.__doc__, "parameters": parameters}
    return {"type": "function", "function": about}


def pydantic_ai(client: AsyncOpenAI, functions: list):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from agentfsm.integrations.pydantic_ai import Guard

    model = OpenAIChatModel("scripted", provider=OpenAIProvider(openai_client=client))
    agent, history = Agent(model, instructions=PROMPT, tools=functions, capabilities=[Guard()]), []

    async def answer(message: str) -> str:
        result = await agent.run(message, message_history=history)
        history.extend(result.new_messages())
        return result.output

    return answer


def langchain(client: AsyncOpenAI, functions: list):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    from agentfsm.integrations.langchain import Guard

    model = ChatOpenAI(model="scripted", api_key="none", root_async_client=client, async_client=client.chat.completions)
    agent, history = create_agent(model, functions, system_prompt=PROMPT, middleware=[Guard()]), []

    async def answer(message: str) -> str:
        history[:] = (await agent.ainvoke({"messages": [*history, ("user", message)]}))["messages"]
        return history[-1].text

    return answer


AGENTS = {agent.__name__: agent for agent in (plain_loop, pydantic_ai, langchain)}
