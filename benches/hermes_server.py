"""Runs in Hermes Agent's environment, and answers tool calls in the form that MCP gives them."""

import importlib
import json
import os
import sys


def serve() -> None:
    # Whatever Hermes or its children print or read must miss the protocol.
    requests, replies = open(os.dup(0), "rb"), open(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(sys.stderr.fileno(), 1)
    handle = importlib.import_module("model_tools").handle_function_call
    for line in requests:
        request = json.loads(line)
        text = handle(request["params"]["name"], request["params"]["arguments"], task_id="bench")
        reply = {"id": request["id"], "result": {"content": [{"type": "text", "text": text}]}}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve()
