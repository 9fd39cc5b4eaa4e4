"""errand on Docker beside other resident servers, and the ways around its own slow cases."""

import json
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import rival_servers
from agents import Errand
from measure import Row, Series, at_most, below, expect, faster, run, say, since
from rival_servers import Codex
from sites import IMAGE, ROOT, Bench, Site, site
from table import START, start
from workloads import Workloads, script

sys.path.append(str(ROOT / "python"))
import errand

ECHO, READ = "`terminal`, `echo`", "`read_file`, 200 lines"
BORROWING = ["terminal.docker_image=errand-test:busybox", f"terminal.guest_python_image={IMAGE}"]
THINKING_SECONDS = 2
SESSIONS = 200


def in_turn(rounds: int, samples: dict[str, Callable[[], float]]) -> list[Series]:
    found = [Series(name).fill(0, sample) for name, sample in samples.items()]
    for _ in range(rounds):
        for series in found:
            series.take(samples[series.name])
    return found


def calls(bench: Bench, project: Workloads) -> Iterator[Row]:
    with Codex(bench) as codex, rival_servers.swe_rex(bench) as rex:
        codex.shell(f"python3 -c {shlex.quote(script('seed'))}")
        samples = {"errand": project.echo, "Codex": codex.echo, "SWE-ReX": rex.stateless}
        ours, *others, session = in_turn(
            bench.rounds * 2, {**samples, "SWE-ReX's session": rex.stateful}
        )
        for theirs in (*others, session):
            yield Row(ECHO, "docker", ours, theirs, at_most(ours, 1, theirs))
        ours, theirs = in_turn(bench.rounds * 2, {"errand": project.read, "Codex": codex.read})
        yield Row(READ, "docker", ours, theirs, at_most(ours, 1, theirs))


def starts(place: Site, project: Workloads) -> Iterator[Row]:
    bench = place.bench

    def after_thinking() -> float:
        with Errand(
            place.command(place.new_sandbox()), bench.env, bench.directory(), "--warm"
        ) as agent:
            time.sleep(THINKING_SECONDS)
            result, took = agent.call("terminal", command="echo ready")
        expect(result["output"] == "ready", "ready", result)
        return took

    # Codex's container has no network either.
    offline = "terminal.docker_network=false"
    samples: dict[str, Callable[[], float]] = {
        "errand": partial(start, lambda: place.errand(place.new_sandbox(), offline)),
        "Codex": partial(start, lambda: Codex(bench)),
    }
    ours, theirs = in_turn(min(bench.rounds, 15), samples)
    yield Row(START, "docker", ours, theirs, at_most(ours, 1.15, theirs))
    samples = {"errand": after_thinking, "a warm call": project.echo}
    ours, warm = in_turn(min(bench.rounds, 10), samples)
    name = f"the first call, {THINKING_SECONDS} s after `--warm`"
    yield Row(name, "docker", ours, warm, at_most(ours, 3, warm))


def borrowed(place: Site, own: Workloads) -> Iterator[Row]:
    with place.errand(place.new_sandbox(), *BORROWING) as agent:
        lent = Workloads(agent, python="/.errand/python/bin/python3")
        for name, work in {
            "`echo`": Workloads.echo,
            "a read": Workloads.read,
            "a write": Workloads.write,
            "`print(1)`": Workloads.print_one,
            "a script with 20 reads": Workloads.reads,
        }.items():
            samples: dict[str, Callable[[], float]] = {
                "errand": partial(work, lent),
                "Debian": partial(work, own),
            }
            ours, theirs = in_turn(place.bench.rounds, samples)
            yield Row(f"BusyBox, lent: {name}", "docker", ours, theirs, at_most(ours, 1.2, theirs))


def command_line(place: Site, sandbox: str) -> Row:
    """The container is running already."""
    env = {**place.bench.env, "ERRAND_SESSIONS_DIR": str(place.bench.directory())}

    def sample(*flags: str) -> float:
        argv = [*place.command(sandbox), *flags, "call", "terminal", '{"command": "echo hi"}']
        began = time.perf_counter()
        said = run(*argv, env=env)
        took = since(began)
        expect(json.loads(said)["output"] == "hi", "hi", said)
        return took

    samples: dict[str, Callable[[], float]] = {
        "errand": partial(sample, "--session", "bench"),
        "with none": sample,
    }
    try:
        ours, alone = in_turn(place.bench.rounds, samples)
    finally:
        run(place.bench.binary, "session", "close", "bench", env=env)
    return Row("`errand call` in a named session", "docker", ours, alone, faster(ours, 5, alone))


def memory(place: Site) -> Row:
    """All of the process's peak counts, its first 20 MB too."""
    limits = dict.fromkeys(["container_cpu", "container_memory", "docker_pids_limit"], 0)
    config = {"terminal": {**place.settings, **limits, "sandbox": place.new_sandbox()}}
    variables = {**place.bench.env, "ERRAND_BINARY": str(place.bench.binary)}
    with mock.patch.dict(os.environ, variables, clear=True), ExitStack() as stack:
        for number in range(SESSIONS):
            session = stack.enter_context(errand.Session(config))
            session.call("terminal", {"command": f"export N={number}; seq 200 >{number}.txt"})
            code = "import hermes_tools as t, os; print(t.read_file(os.environ['N'] + '.txt'))"
            result = session.call("execute_code", {"code": code})
            expect("200|200" in result["output"], "the file's last line", result)
        children = "".join(path.read_text() for path in Path("/proc/self/task").glob("*/children"))
        [pid] = [
            it
            for it in children.split()
            if b"\0serve\0" in Path(f"/proc/{it}/cmdline").read_bytes()
        ]
        peak = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    each = Series("errand", [int(peak) * 1024 / 1e6 / SESSIONS])
    return Row(
        f"MB a session, of {SESSIONS} in one process", "docker", each, None, below(each, 1, "MB")
    )


def section(bench: Bench) -> list[Row]:
    if "docker" not in bench.backends:
        return []
    say("Rivals on docker")
    rival_servers.install()
    with site(bench, "docker") as place:
        with place.errand(sandbox := place.new_sandbox()) as agent:
            project = Workloads(agent)
            rows = [*calls(bench, project), *borrowed(place, project), command_line(place, sandbox)]
            rows += starts(place, project)
        return [*rows, memory(place)]
