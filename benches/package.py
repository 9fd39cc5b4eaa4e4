"""What a call from Python costs, and what the plug-in does for Hermes Agent."""

import json
import os
import sys
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

from hermes_chat import PLUG_IN, chat
from measure import Row, Series, Verdict, expect, faster, figure, say, since
from sites import ROOT, Bench, Site, need, site
from table import HERMES
from workloads import SEED, Workloads, check_page, script

sys.path.append(str(ROOT / "python"))
import errand

MOST_EXTRA_MS = 0.5
PLUG_IN_GOAL = 100


def calls(bench: Bench, place: Site, backend: str) -> Iterator[Row]:
    """Over MCP the clock stops at the reply's last byte. From Python it stops at the dict."""
    sandbox = place.new_sandbox()
    config = {"terminal": {**place.settings, "sandbox": sandbox}}
    with place.errand(sandbox) as agent:
        project = Workloads(agent).project
        with mock.patch.dict(os.environ, bench.env, ERRAND_BINARY=str(bench.binary), clear=True):
            session = errand.Session(config, overrides={"terminal.cwd": project})
        work: dict[str, dict[str, Any]] = {
            "terminal": {"command": "echo hello"},
            "read_file": {"path": f"{project}/0.txt"},
        }
        with session:
            for tool, arguments in work.items():

                def from_python(tool: str = tool, arguments: dict[str, Any] = arguments) -> float:
                    began = time.perf_counter()
                    result = session.call(tool, arguments)
                    took = since(began)
                    if tool == "read_file":
                        check_page(result)
                    expect(result.get("output", "hello") == "hello", "hello", result)
                    return took

                def over_mcp(tool: str = tool, arguments: dict[str, Any] = arguments) -> float:
                    return agent.call(tool, **arguments)[1]

                ours, theirs = (
                    Series("Python").fill(0, from_python),
                    Series("MCP").fill(0, over_mcp),
                )
                for _ in range(bench.rounds * 6):
                    ours.take(from_python)
                    theirs.take(over_mcp)
                extra = ours.median - theirs.median
                goal = f"≤ MCP + {MOST_EXTRA_MS} ms"
                verdict = Verdict(
                    goal, f"{'+' * (extra >= 0)}{figure(extra)} ms", extra <= MOST_EXTRA_MS
                )
                yield Row(f"`{tool}`", backend, ours, theirs, verdict)


def in_hermes(bench: Bench, place: Site, has_plug_in: bool, rounds: int) -> Series:
    """The first script warms up. Each time includes a turn of Hermes's own loop."""
    seed = {"command": f"cd /root && {SEED}"}
    reads = [{"code": script("reads", turn, "/root/project")} for turn in range(rounds + 1)]
    terminal = {**place.settings, "sandbox": place.new_sandbox()}
    terminal |= {"docker_persist_across_processes": "false", "docker_orphan_reaper": "false"}
    config = {
        "terminal": terminal,
        "approvals": {"mode": "off"},
        "plugins": PLUG_IN if has_plug_in else {},
    }
    path = f"{ROOT}/python:{bench.cache}/package-metadata"
    env = {**bench.env, "PYTHONPATH": path, "ERRAND_BINARY": str(bench.binary)}
    # Hermes would load every public certificate five times a turn, for a model that has no TLS.
    env["SSL_CERT_DIR"] = str(bench.directory())
    steps = [("terminal", seed), *(("execute_code", arguments) for arguments in reads)]
    record = chat(bench.cache / "hermes", bench.directory(), config, env, steps)
    for text in record.results[1:]:
        result = json.JSONDecoder().raw_decode(text)[0]
        expect(result["output"].strip() == "20", "20 whole files", result)
        expect(("tool_bytes_saved" in result) == has_plug_in, "the right tool's result", result)
    return Series("with errand" if has_plug_in else "Hermes alone", record.milliseconds[2:])


def measure(bench: Bench, backend: str) -> Iterator[Row]:
    say(f"Python on {backend}")
    with site(bench, backend) as place:
        yield from calls(bench, place, backend)
        if backend == "docker" and bench.with_hermes:
            need(f"need_venv hermes {HERMES}; scripts/setup/45-python-package.sh")
            ours = in_hermes(bench, place, True, min(bench.rounds, 20))
            theirs = in_hermes(bench, place, False, min(bench.rounds, 3))
            yield Row(
                "Hermes's script with 20 reads",
                backend,
                ours,
                theirs,
                faster(ours, PLUG_IN_GOAL, theirs),
            )


def section(bench: Bench) -> list[Row]:
    chosen = [backend for backend in ("local", "docker") if backend in bench.backends]
    return [row for backend in chosen for row in measure(bench, backend)]
