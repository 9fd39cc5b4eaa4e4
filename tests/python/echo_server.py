"""An MCP server whose one tool gives back its argument, or the value that `literal` spells."""

import json
import sys

TOOL = {"name": "echo", "inputSchema": {"type": "object"}}

for line in sys.stdin:
    request = json.loads(line)
    params, reply = request.get("params", {}), {"jsonrpc": "2.0", "id": request.get("id")}
    if request["method"] == "initialize":
        reply["result"] = {
            "protocolVersion": params["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "echo", "version": "0"},
        }
    elif request["method"] == "tools/list":
        reply["result"] = {"tools": [TOOL]}
    elif request["method"] == "tools/call":
        given = params["arguments"]
        data = {"value": json.loads(given["literal"]) if "literal" in given else given["value"]}
        text = json.dumps(data) if given.get("as_text", True) else "Done."
        reply["result"] = {"content": [{"type": "text", "text": text}]}
        if given.get("as_data", True):
            reply["result"]["structuredContent"] = data
    else:
        reply["error"] = {"code": -32601, "message": "There is no such method."}
    if "id" in request:
        print(json.dumps(reply), flush=True)
