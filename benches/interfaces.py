"""Each tool through each interface, on a small and a large input, beside a plain command."""

import http.client
import http.server
import itertools
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

from agents import HELLO, Errand, Object
from documents import Quiet
from measure import Row, expect, in_turn, say, spawn, timed
from service import serving
from sites import ROOT, Bench, need, program
from workloads import ON_TARGET

sys.path.append(str(ROOT / "python"))
import errand

FLOOR = "Floor"
Call = Callable[[str, Object], Object]


@dataclass(frozen=True)
class Case:
    name: str
    # The plain command that does the same work.
    floor: str
    tool: str
    # Takes a number that no other call has had.
    arguments: Callable[[int], Object]
    # What the result must hold, as JSON.
    wanted: str


def files(project: Path, name: str, size: str) -> Iterator[Case]:
    text = (project / name).read_text()
    lines, edited = text.count("\n"), project / f"{name}.edited"
    edited.write_text(f"{text}the end 0\n")

    def command(_: int) -> Object:
        return {"command": f"cat {name}; echo the end"}

    def page(_: int) -> Object:
        return {"path": name, "offset": lines - 49}

    def write(turn: int) -> Object:
        return {"path": "written", "content": f"{text}{turn}"}

    def edit(turn: int) -> Object:
        old = "\nthe end 0"
        return {"path": edited.name, "old_string": old, "new_string": f"{old}{turn}"}

    def script(_: int) -> Object:
        return {"code": f"print(open('{name}').read(), 'the end')"}

    yield Case(f"`terminal`, {size} of output", f"cat {name} | cat", "terminal", command, "the end")
    tail = f"wc -l {name}; tail -n 50 {name}"
    yield Case(f"`read_file`, the end of {size}", tail, "read_file", page, f"{lines}|")
    yield Case(f"`write_file`, {size}", f"cp {name} copy", "write_file", write, "bytes_written")
    sed = f"sed -i 's/^the end 0/&1/' {edited.name}"
    yield Case(f"`patch`, in {size}", sed, "patch", edit, "+the end 0")
    python = f'python3 -c "{script(0)["code"]}" | cat'
    yield Case(f"`execute_code`, {size} of output", python, "execute_code", script, "the end")


def cases(bench: Bench, project: Path, port: int) -> Iterator[Case]:
    subprocess.run(["sh", ON_TARGET / "sources.sh"], cwd=project, env=bench.env, check=True)
    yield from files(project, "small", "5 KB")
    yield from files(project, "large", "5 MB")
    package = next(project.glob("tree/1/*/json"))
    for tree in package, project / "tree":
        size = f"{sum(it.is_file() for it in tree.rglob('*')):,} files"
        text = {"pattern": r"class \w+DecodeError", "path": str(tree)}
        names = {"pattern": "scann*.py", "target": "files", "path": str(tree)}
        for name, floor, search, wanted in (
            ("text", f"rg -n '{text['pattern']}' {tree}", text, "JSONDecodeError"),
            ("names", f"rg --files -g 'scann*.py' {tree}", names, "scanner.py"),
        ):
            same = partial(lambda search, _: search, search)
            yield Case(f"`search_files`, {name} in {size}", floor, "search_files", same, wanted)
    for name, size in ("small", "5 KB"), ("large", "5 MB"):
        (project / f"{name}.txt").symlink_to(name)
        url = f"http://127.0.0.1:{port}/{name}.txt"
        fetch = partial(lambda url, turn: {"urls": [f"{url}?{turn}"]}, url)
        yield Case(
            f"`web_extract`, {size} of text", f"curl -s {url}", "web_extract", fetch, "import"
        )


def command_line(argv: list[str], bench: Bench, project: Path) -> Call:
    def call(tool: str, arguments: Object) -> Object:
        words, given = [*argv, "call", tool, "-"], json.dumps(arguments).encode()
        done = subprocess.run(words, input=given, env=bench.env, cwd=project, capture_output=True)
        expect(done.returncode == 0, "success", done.stdout + done.stderr)
        return dict(json.loads(done.stdout))

    return call


def over_http(address: str, key: str) -> Call:
    """A client of MCP over HTTP, on one connection."""
    connection, numbers = http.client.HTTPConnection(address), itertools.count()
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    headers["Accept"] = "application/json, text/event-stream"

    def post(**message: object) -> bytes:
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        connection.request("POST", "/mcp/bench", body, headers)
        reply = connection.getresponse()
        if session := reply.getheader("Mcp-Session-Id"):
            headers["Mcp-Session-Id"] = session
        body = reply.read()
        expect(reply.status < 300, "success", body)
        return body

    def call(tool: str, arguments: Object) -> Object:
        params = {"name": tool, "arguments": arguments}
        body = post(id=next(numbers), method="tools/call", params=params)
        reply = json.JSONDecoder().raw_decode(body[body.index(b"{") :].decode())[0]
        return dict(json.loads(reply["result"]["content"][0]["text"]))

    post(id=next(numbers), method="initialize", params=HELLO)
    post(method="notifications/initialized")
    return call


def interfaces(bench: Bench, project: Path, cleanup: ExitStack) -> dict[str, Call]:
    config = bench.directory() / "config.yaml"
    settings = {"terminal": {"cwd": str(project)}, "web": {"private_hosts": ["127.0.0.1"]}}
    config.write_text(json.dumps(settings))
    argv = [str(bench.binary), "--config", str(config)]
    agent = cleanup.enter_context(Errand(argv, bench.env, bench.directory()))
    with mock.patch.dict(os.environ, bench.env, ERRAND_BINARY=str(bench.binary), clear=True):
        session = cleanup.enter_context(errand.Session(config))
    url, key = cleanup.enter_context(serving(bench, config, "--share-host"))
    return {
        "Command line": command_line(argv, bench, project),
        "MCP": lambda tool, arguments: agent.call(tool, **arguments)[0],
        "Python": lambda tool, arguments: dict(session.call(tool, arguments)),
        "HTTP": over_http(url.removeprefix("http://"), key),
    }


def section(bench: Bench) -> list[Row]:
    if "local" not in bench.backends:
        return []
    say("Each tool through each interface")
    need("have rg || need_apt ripgrep; have curl || need_apt curl")
    project, turns, rows = bench.directory(), itertools.count(), []

    def sample(call: Call, case: Case) -> float:
        arguments, results = case.arguments(next(turns)), []
        took = timed(lambda: results.append(call(case.tool, arguments)))
        holds = case.wanted in json.dumps(results[0]) and not results[0].get("error")
        expect(holds, f"{case.wanted} from {case.name}", results[0])
        return took

    with ExitStack() as cleanup:
        web = http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=project))
        threading.Thread(target=web.serve_forever).start()
        cleanup.callback(web.shutdown)
        calls = interfaces(bench, project, cleanup)
        for case in cases(bench, project, web.server_port):
            floor = [program("bash"), "-c", f"cd {project}; {{ {case.floor}; }} >/dev/null"]
            samples: dict[str, Callable[[], float]] = {
                **{name: partial(sample, call, case) for name, call in calls.items()},
                FLOOR: partial(spawn, floor, bench.env),
            }
            rows += [Row(case.name, it.name, it) for it in in_turn(min(bench.rounds, 9), samples)]
    return sorted(rows, key=lambda row: row.workload.partition(",")[0])
