"""The same work in each system, with its default settings: a scripted model, and one trivial tool call a turn.

Each module has `build(turns, tool)`, which gives an async function that makes one run. `tool` is an async function of
one integer. The run makes `turns` model calls, and calls the tool after each but the last. Some have
`build_sync` too, where both functions are sync.
"""

import os

os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false")

PEERS = {
    "agentfsm": "ours",
    "bare loop": "bare",
    "Burr": "burr",
    "LangGraph": "langgraph",
    "OpenAI Agents": "openai_agents",
    "Pydantic AI": "pydantic_ai",
}
