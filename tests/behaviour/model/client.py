"""Makes the calls on stdin with the official SDK. Arguments: the binary, and flags of `mcp`."""

import asyncio
import json
import os
import re
import sys

from mcp import Client, StdioServerParameters


def plain(model):
    return model.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"meta"})


async def main():
    server = StdioServerParameters(
        command=sys.argv[1], args=["mcp", *sys.argv[2:]], env=dict(os.environ)
    )
    async with Client(server) as client:
        tools = [plain(tool) for tool in (await client.list_tools()).tools]
        results, job = [], ""
        for tool, arguments in json.load(sys.stdin):
            arguments = json.loads(json.dumps(arguments).replace("$JOB", job))
            results.append(plain(await client.call_tool(tool, arguments)))
            if arguments.get("background"):
                job = re.search(r"proc_\w+", results[-1]["content"][0]["text"])[0]
        print(json.dumps({"instructions": client.instructions, "tools": tools, "results": results}))


asyncio.run(main())
