"""An MCP server, on the official SDK, whose one tool gives the picture that its argument names."""

import sys

from mcp.server.mcpserver import Image, MCPServer

server = MCPServer("camera")


@server.tool()
def snap() -> Image:
    return Image(path=sys.argv[1])


server.run()
