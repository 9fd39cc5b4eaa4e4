"""errand and Hermes Agent, each as a child process that answers tool calls on its pipes."""

import json
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from measure import Failure, expect, since

Object = dict[str, Any]
CLIENT = {"name": "bench", "version": "1"}
HELLO: Object = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": CLIENT}


class Agent:
    """Speaks JSON-RPC, a line a message. Calls may overlap."""

    def __init__(self, argv: Sequence[str | Path], env: Mapping[str, str], cwd: Path) -> None:
        self.log = cwd / "stderr.log"
        pipe = subprocess.PIPE
        with self.log.open("wb") as log:
            self.child = subprocess.Popen(
                argv, env=env, cwd=cwd, stdin=pipe, stdout=pipe, stderr=log, bufsize=1 << 16
            )
        assert self.child.stdin and self.child.stdout
        self.requests, self.replies = self.child.stdin, self.child.stdout
        self.count = 0
        self.began: dict[int, float] = {}
        self.arrived: dict[int, tuple[Object, float]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.child.communicate(timeout=60)
        except subprocess.TimeoutExpired:
            self.child.kill()
            raise Failure("an agent did not end when its input closed") from None

    def send(self, method: str, params: Object) -> int:
        self.count += 1
        message = {"jsonrpc": "2.0", "id": self.count, "method": method, "params": params}
        line = json.dumps(message).encode() + b"\n"
        self.began[self.count] = time.perf_counter()
        self.requests.write(line)
        self.requests.flush()
        return self.count

    def receive(self, number: int) -> tuple[Object, float]:
        """The reply, and the milliseconds from the request's first byte to the reply's last."""
        while number not in self.arrived:
            line = self.replies.readline()
            now = time.perf_counter()
            if not line:
                raise Failure(f"an agent ended, and said: {self.log.read_text()[-2000:]}")
            message = json.loads(line)
            if "id" in message:
                expect("result" in message, "a result", message)
                took = (now - self.began.pop(message["id"])) * 1000
                self.arrived[message["id"]] = message["result"], took
        return self.arrived.pop(number)

    def begin(self, tool: str, **arguments: object) -> int:
        return self.send("tools/call", {"name": tool, "arguments": arguments})

    def finish(self, number: int) -> tuple[Object, float]:
        reply, took = self.receive(number)
        result: Object = json.loads(reply["content"][0]["text"])
        expect(not result.get("error"), "no error", result)
        return result, took

    def call(self, tool: str, **arguments: object) -> tuple[Object, float]:
        return self.finish(self.begin(tool, **arguments))

    def shell(self, command: str) -> str:
        """The output of a command that must succeed."""
        result, _ = self.call("terminal", command=command)
        expect(result["exit_code"] == 0, f"success of {command[:200]}", result)
        return str(result["output"])

    def together(self, numbers: Sequence[int]) -> tuple[list[Object], float]:
        """The results of calls just begun, and the milliseconds until the last came."""
        began = self.began[numbers[0]]
        return [self.finish(number)[0] for number in numbers], since(began)

    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self.child.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


class Errand(Agent):
    def __init__(
        self, argv: Sequence[str | Path], env: Mapping[str, str], cwd: Path, *options: str
    ) -> None:
        super().__init__([*argv, "mcp", *options], env, cwd)
        self.receive(self.send("initialize", HELLO))
        self.requests.write(b'{"jsonrpc":"2.0","method":"notifications/initialized"}\n')


class Hermes(Agent):
    def __init__(self, venv: Path, env: Mapping[str, str], cwd: Path) -> None:
        home = cwd / "hermes-home"
        home.mkdir()
        (home / "config.yaml").write_text('approvals:\n  mode: "off"\n')
        # These keep it off the network, and make it remove its container.
        own = {
            "HERMES_HOME": str(home),
            "TIRITH_ENABLED": "0",
            "HERMES_DISABLE_LAZY_INSTALLS": "1",
            "TERMINAL_DOCKER_PERSIST_ACROSS_PROCESSES": "false",
            "TERMINAL_DOCKER_ORPHAN_REAPER": "false",
        }
        server = Path(__file__).with_name("hermes_server.py")
        super().__init__([venv / "bin/python", "-P", server], {**env, **own}, cwd)
