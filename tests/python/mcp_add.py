"""Stands for `claude mcp add NAME -- COMMAND...`: the MCP SDK starts COMMAND and makes a call."""

import asyncio
import os
import sys

from mcp import Client, StdioServerParameters


async def main():
    command, *args = sys.argv[sys.argv.index("--") + 1 :]
    env = {"ERRAND_SESSIONS_DIR": os.environ["ERRAND_SESSIONS_DIR"]}
    async with Client(StdioServerParameters(command=command, args=args, env=env)) as client:
        result = await client.call_tool("terminal", {"command": "echo from the client"})
    assert result.content[0].text == "from the client", result


asyncio.run(main())
