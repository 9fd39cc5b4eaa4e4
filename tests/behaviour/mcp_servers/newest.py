"""An MCP server of the revision 2026-07-28 alone, which has no `initialize`."""

import json
import sys

CACHE = {"ttlMs": 0, "cacheScope": "private"}
RESULTS = {
    "server/discover": {
        "supportedVersions": ["2026-07-28"],
        "capabilities": {"tools": {}},
        **CACHE,
    },
    "tools/list": {"tools": [{"name": "greet", "inputSchema": {"type": "object"}}], **CACHE},
    "tools/call": {"content": [{"type": "text", "text": "hello"}]},
}

for line in sys.stdin:
    request = json.loads(line)
    meta = request.get("params", {}).get("_meta", {})
    if meta.get("io.modelcontextprotocol/protocolVersion") == "2026-07-28":
        reply = {"result": {"resultType": "complete", **RESULTS[request["method"]]}}
    else:
        reply = {"error": {"code": -32601, "message": "Method not found"}}
    print(json.dumps({"jsonrpc": "2.0", "id": request.get("id"), **reply}), flush=True)
