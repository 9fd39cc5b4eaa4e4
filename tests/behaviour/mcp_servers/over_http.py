"""An MCP server of the official SDK, over streamable HTTP on loopback. It prints its port."""

import socket

import uvicorn
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("over-http", log_level="ERROR")


@server.tool()
def header(name: str, context: Context) -> str:
    """Gives a header of the request."""
    return context.request_context.request.headers[name]


listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="error")).run([listener])
