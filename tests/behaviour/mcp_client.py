"""Drives `errand mcp` with the official SDK. Arguments: the binary, and the connect mode."""

import asyncio
import json
import os
import sys

from mcp import Client, StdioServerParameters


async def main():
    server = StdioServerParameters(command=sys.argv[1], args=["mcp"], env=dict(os.environ))
    async with Client(server, mode=sys.argv[2]) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert {"terminal", "process", "execute_code", "patch"} <= set(tools), tools
        assert tools["read_file"].annotations.read_only_hint
        assert not tools["patch"].annotations.read_only_hint

        await client.call_tool("write_file", {"path": "a", "content": "from the client"})
        code = "from hermes_tools import terminal\nprint(terminal('cat a; id -un')['output'])"
        result = await client.call_tool("execute_code", {"code": code})
        assert not result.is_error, result
        assert json.loads(result.content[0].text) == result.structured_content
        print(result.structured_content["output"], end="")

        missing = await client.call_tool("read_file", {"path": "none"})
        assert missing.is_error
        assert missing.structured_content["error_kind"] == "not_found"

        # The command ends only once its progress has arrived and a second call has run.
        async def on_progress(progress, total, message):
            if "waiting" in message:
                asyncio.get_running_loop().call_soon(seen.set)

        seen = asyncio.Event()
        command = {"command": "echo waiting; until [ -e go ]; do sleep .1; done"}
        slow = asyncio.create_task(
            client.call_tool("terminal", command, progress_callback=on_progress)
        )
        await seen.wait()
        await client.call_tool("terminal", {"command": "touch go"})
        assert (await slow).structured_content["output"] == "waiting"


asyncio.run(main())
