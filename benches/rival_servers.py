"""Codex's exec-server and SWE-ReX's server, each in a container of the image that errand gets."""

import base64
import json
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

from agents import Agent, Object
from measure import expect, run, since
from sites import IMAGE, SYSTEM_PATH, Bench, await_success, need, program

CODEX, SWE_REX = "openai-codex-cli-bin==0.169.0", "swe-rex==1.4.0 aiohttp"
# errand's default limits.
DOCKER_RUN = ["run", "--rm", "--cpus=1", "--memory=5120m"]


def install() -> None:
    # SWE-ReX's packages are installed here, and run in the image.
    expect(sys.version_info[:2] == (3, 11), "Python 3.11, as in the image", sys.version)
    need(f"need_venv codex {CODEX}; need_venv swe-rex {SWE_REX}")


def packages(bench: Bench, venv: str) -> Path:
    return bench.cache / venv / "lib/python3.11/site-packages"


class Codex(Agent):
    """It is reached through `docker run -i`, and has no network."""

    def __init__(self, bench: Bench) -> None:
        binary = packages(bench, "codex") / "codex_cli_bin/bin/codex-exec-server"
        argv = [program("docker"), *DOCKER_RUN, "--interactive", "--network=none"]
        argv += [f"--volume={binary}:/server:ro", IMAGE, "/server", "--listen", "stdio"]
        super().__init__(argv, bench.env, bench.directory())
        self.receive(self.send("initialize", {"clientName": "bench"}))
        self.requests.write(b'{"method":"initialized","params":{}}\n')

    def command(self, text: str) -> tuple[str, float]:
        """The output, and the time until the exit is reported."""
        name = f"p{self.count}"
        start = {"processId": name, "argv": ["bash", "-c", text], "cwd": "file:///root"}
        number = self.send("process/start", {**start, "env": {"PATH": SYSTEM_PATH}, "tty": False})
        output, took = b"", 0.0
        while True:
            line = self.replies.readline()
            now = since(self.began[number])
            message = json.loads(line or "{}")
            expect(message and "error" not in message, "Codex's answer", message)
            if message.get("method") == "process/closed":
                return output.decode().strip(), took
            if message.get("method") in ("process/output", "process/exited"):
                output += base64.b64decode(message["params"].get("chunk", ""))
                took = now

    def shell(self, command: str) -> str:
        return self.command(command)[0]

    def echo(self) -> float:
        word = f"hello-{self.count}"
        output, took = self.command(f"echo {word}")
        expect(output == word, word, output)
        return took

    def read(self) -> float:
        result, took = self.receive(
            self.send("fs/readFile", {"path": "file:///root/project/0.txt"})
        )
        lines = base64.b64decode(result["dataBase64"]).splitlines()
        expect(len(lines) == 200 and b"line 199" in lines[-1], "the file's 200 lines", result)
        return took


class SweRex:
    """A bare HTTP client on one connection, which is faster than SWE-ReX's own."""

    def __init__(self, port: int, token: str) -> None:
        self.connection, self.token, self.count = HTTPConnection("127.0.0.1", port), token, 0
        self.post("create_session", {"session_type": "bash"})

    def post(self, path: str, body: Object) -> tuple[Object, float]:
        data = json.dumps(body).encode()
        headers = {"X-API-Key": self.token, "Content-Type": "application/json"}
        began = time.perf_counter()
        self.connection.request("POST", f"/{path}", data, headers)
        reply = self.connection.getresponse().read()
        took = since(began)
        return json.loads(reply), took

    def echo(self, path: str, key: str, **more: object) -> float:
        self.count += 1
        result, took = self.post(path, {"command": f"echo hello-{self.count}", **more})
        expect(result.get(key, "").strip() == f"hello-{self.count}", "the word", result)
        return took

    def stateless(self) -> float:
        return self.echo("execute", "stdout", shell=True)

    def stateful(self) -> float:
        return self.echo("run_in_session", "output", action_type="bash")


@contextmanager
def swe_rex(bench: Bench) -> Iterator[SweRex]:
    name, token = bench.name(), os.urandom(16).hex()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # With the host's network, no proxy of the engine's carries the packets.
    flags = ["--detach", "--name", name, "--network=host", "--env=PYTHONPATH=/packages"]
    flags += [f"--volume={packages(bench, 'swe-rex')}:/packages:ro"]
    server = f"python3 -m swerex.server --host 127.0.0.1 --port {port} --auth-token {token}"
    run("docker", *DOCKER_RUN, *flags, IMAGE, *server.split())
    try:
        await_success("docker", "exec", name, "nc", "-z", "127.0.0.1", str(port))
        yield SweRex(port, token)
    finally:
        run("docker", "rm", "--force", name)
