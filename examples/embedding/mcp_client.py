"""A step's timeout reaches an MCP server, which is this file too: `python -m examples.embedding.mcp_client`."""

import asyncio
import sys

from mcp import Client, StdioServerParameters
from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

import agentfsm as fsm
from agentfsm.integrations import mcp

server = MCPServer("library", log_level="ERROR")
stopped = asyncio.Event()


@server.tool()
async def search(query: str) -> str:
    try:
        return await asyncio.sleep(60, "3 books")
    finally:
        stopped.set()


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
async def status() -> str:
    await stopped.wait()
    return "The server has stopped its search."


async def main() -> None:
    async with Client(StdioServerParameters(command=sys.executable, args=[__file__, "serve"])) as client:
        tools = mcp.guard(client, trusted=True, reads={"search": {"timeout": 1}})

        async def agent() -> str:
            try:
                await tools.call_tool("search", {"query": "state machines"})
            except fsm.StepTimedOut as error:
                print(error)
            return (await tools.call_tool("status")).content[0].text

        print(await fsm.Run(deadline=30).execute(agent))


if __name__ == "__main__":
    server.run() if "serve" in sys.argv else asyncio.run(main())
