"""Runs the real `hermes` command against a scripted model on loopback."""

import json
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

Object = dict[str, Any]
PLUG_IN = {"enabled": ["errand"], "entries": {"errand": {"allow_tool_override": True}}}
# These keep it off the network.
OFFLINE = {"TIRITH_ENABLED": "0", "HERMES_DISABLE_LAZY_INSTALLS": "1"}


@dataclass
class Chat:
    """What the model got. A time is from its call to the request that brings the result."""

    calls: Sequence[tuple[str, Object]]
    results: list[Any] = field(default_factory=list)
    milliseconds: list[float] = field(default_factory=list)
    tools: dict[str, Object] = field(default_factory=dict)
    stderr: str = ""
    sent_at: float = 0

    def answer(self, request: Object) -> Object:
        if request.get("tools"):
            self.tools = {it["function"]["name"]: it["function"] for it in request["tools"]}
            if request["messages"][-1]["role"] == "tool":
                self.milliseconds.append((time.perf_counter() - self.sent_at) * 1000)
                self.results.append(request["messages"][-1]["content"])
        if not request.get("tools") or len(self.results) == len(self.calls):
            return {"role": "assistant", "content": "Done."}
        name, arguments = self.calls[len(self.results)]
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"index": 0, "id": f"c{len(self.results)}", "type": "function", "function": function}
        self.sent_at = time.perf_counter()
        return {"role": "assistant", "content": None, "tool_calls": [call]}


@contextmanager
def scripted_model(calls: Sequence[tuple[str, Object]]) -> Iterator[tuple[str, Chat]]:
    """An OpenAI-compatible server that makes these calls in turn, and its address."""
    record = Chat(calls)

    class Model(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            message = record.answer(request)
            reason = "tool_calls" if "tool_calls" in message else "stop"
            choice = {"index": 0, "message": message, "delta": message, "finish_reason": reason}
            body = json.dumps({"id": "1", "created": 0, "model": "scripted", "choices": [choice]})
            self.send_response(200)
            streams = request.get("stream")
            self.send_header("Content-Type", "text/event-stream" if streams else "application/json")
            self.end_headers()
            self.wfile.write((f"data: {body}\n\ndata: [DONE]\n\n" if streams else body).encode())

        def log_message(self, format: str, *args: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", record
        finally:
            server.shutdown()


def model_at(url: str) -> Object:
    """Hermes's section `model`."""
    model = {"provider": "custom", "default": "scripted", "base_url": f"{url}/v1"}
    return model | {"api_key": "none", "context_length": "200000"}


def offline(url: str) -> dict[str, str]:
    """Whatever else Hermes would fetch goes to the model's server, which refuses it."""
    return {**OFFLINE, "https_proxy": url, "http_proxy": url, "no_proxy": "127.0.0.1"}


def chat(
    venv: Path,
    home: Path,
    config: Object,
    env: Mapping[str, str],
    calls: Sequence[tuple[str, Object]],
) -> Chat:
    with scripted_model(calls) as (url, record):
        (home / "config.yaml").write_text(json.dumps({"model": model_at(url), **config}))
        env = {**env, **offline(url), "HERMES_HOME": str(home)}
        argv: list[str | Path] = [venv / "bin/hermes", "chat", "-Q", "-q", "Go."]
        argv += ["-t", "terminal,file,code_execution,web"]
        done = subprocess.run(
            argv, env=env, cwd=home, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
    record.stderr = done.stderr
    if len(record.results) < len(calls):
        raise RuntimeError(f"Hermes ended early: {done.stdout[-2000:]}{done.stderr[-2000:]}")
    return record
