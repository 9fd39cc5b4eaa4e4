"""An MCP server that does what the real ones in the tests do not: it pages its list, has names
that Python cannot spell, hangs and dies. It notes what happens to it in the file $LOG."""

import json
import os
import sys

NAMES = ["get-item", "get_item", "import", "2fa", "env", "hang", "die", "grow", "execute_code"]
NAMES += [f"bulk_{number}" for number in range(30)]
PROPERTIES = {
    "per-page": {"type": "integer"},
    "note": {"type": ["string", "null"]},
    "from": {"type": "string", "description": "Where to start."},
}
PAGE = 4


def note(event):
    with open(os.environ["LOG"], "a") as log:
        print(event, file=log)


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def list_tools(params):
    start = int(params.get("cursor") or 0)
    schema = {"type": "object", "properties": PROPERTIES, "required": ["from"]}
    names = NAMES[start : start + PAGE]
    page = {
        "tools": [{"name": n, "description": f"Does {n}.", "inputSchema": schema} for n in names]
    }
    return {**page, "nextCursor": str(start + PAGE)} if start + PAGE < len(NAMES) else page


def call_tool(params):
    name = params["name"]
    note(name)
    if name == "hang":
        return None
    if name == "die":
        sys.exit("giving up on " + os.environ["SERVER_TOKEN"])
    if name == "grow":
        NAMES.append("grown")
        send(method="notifications/tools/list_changed")
    if params["arguments"].get("from") == "flood":
        return {"content": [{"type": "text", "text": "x" * (17 << 20)}]}
    data = {"names": sorted(os.environ)} if name == "env" else params["arguments"]
    picture = {"type": "image", "data": "AAAA", "mimeType": "image/png"}
    return {"content": [{"type": "text", "text": name}, picture], "structuredContent": data}


def initialize(params):
    return {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {"listChanged": True}},
        "serverInfo": {"name": "awkward", "version": "1"},
    }


print("A banner, which is not JSON.", flush=True)
note(f"started {os.getpid()}")
for line in sys.stdin:
    request = json.loads(line)
    if request["method"] == "notifications/cancelled":
        note("cancelled")
    if "id" in request:
        methods = {"initialize": initialize, "tools/list": list_tools, "tools/call": call_tool}
        result = methods[request["method"]](request.get("params") or {})
        if result is not None:
            send(id=request["id"], result=result)
