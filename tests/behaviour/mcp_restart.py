"""One life of an MCP client. Arguments: the binary, and a JSON list of calls.

It prints each result as a line, and then stays until it is killed.
"""

import asyncio
import json
import os
import sys

from mcp import Client, StdioServerParameters


async def main():
    env = {name: os.environ[name] for name in json.loads(os.environ["PASSED"])}
    server = StdioServerParameters(command=sys.argv[1], args=["--session", "work", "mcp"], env=env)
    async with Client(server) as client:
        for tool, arguments in json.loads(sys.argv[2]):
            result = await client.call_tool(tool, arguments)
            print(json.dumps(result.structured_content), flush=True)
        await asyncio.sleep(600)


asyncio.run(main())
