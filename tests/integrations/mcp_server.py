"""An MCP server over the loopback payment service: `mcp_server.py PAYMENTS_URL [SOCKET_FD]`, on stdio or HTTP."""

import socket
import sys

import httpx
import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("shop", log_level="CRITICAL")


async def ask(method, path, **options):
    async with httpx.AsyncClient(base_url=sys.argv[1], verify=False, timeout=30) as client:
        reply = await client.request(method, path, **options)
    if reply.is_error:
        raise ToolError(f"The service said {reply.status_code}.")
    return reply.text


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
async def find_order(order_id: str) -> str:
    return await ask("GET", f"/orders/{order_id}")


@server.tool()
async def refund(order_id: str, cents: int, context: Context) -> str:
    key = (context.request_context.meta or {}).get("agentfsm/idempotency-key")
    headers = {"Idempotency-Key": key} if key else {}
    return await ask("POST", "/refunds", json={"order_id": order_id, "cents": cents}, headers=headers)


server.add_tool(refund, name="refund_once", annotations=ToolAnnotations(idempotent_hint=True))

if len(sys.argv) == 2:
    server.run()
else:
    config = uvicorn.Config(server.streamable_http_app(), log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
