"""errand on Docker beside other resident servers, and beside itself on another image."""

import json
import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import rival_servers
from agents import Errand
from measure import Row, Series, at_most, below, expect, faster, in_turn, run, say, since
from resident import container
from rival_servers import Codex
from sites import IMAGE, ROOT, Bench, Site, need, program, site
from table import START, start
from workloads import SEED, Workloads, script

sys.path.append(str(ROOT / "python"))
import errand

ECHO, READ = "`terminal`, `echo`", "`read_file`, 200 lines"
BUSYBOX = "terminal.docker_image=errand-test:busybox"
SEARCHED_FILES, NO_LITERAL = 20_000, r"\w+\s+\w+"
THINKING_SECONDS = 2
SURVEYS = ".local/state/errand/docker/surveys"
SESSIONS = 200


def calls(bench: Bench, project: Workloads) -> Iterator[Row]:
    with Codex(bench) as codex, rival_servers.swe_rex(bench) as rex:
        codex.shell(SEED)
        samples = {"errand": project.echo, "Codex": codex.echo, "SWE-ReX": rex.stateless}
        ours, *others = in_turn(bench.rounds * 2, {**samples, "SWE-ReX's session": rex.stateful})
        for theirs, goal in zip(others, (0.65, 0.9, 0.5), strict=True):
            yield Row(ECHO, "docker", ours, theirs, at_most(ours, goal, theirs))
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

    def from_nothing() -> float:
        # Codex's container has no network either.
        offline = "terminal.docker_network=false"
        return start(lambda: place.errand(place.new_sandbox(), offline))

    def first_use() -> float:
        """errand has forgotten what it saw in the image."""
        shutil.rmtree(bench.scratch / SURVEYS)
        return from_nothing()

    samples: dict[str, Callable[[], float]] = {
        "errand": from_nothing,
        "first use": first_use,
        "Codex": partial(start, lambda: Codex(bench)),
    }
    ours, first, theirs = in_turn(min(bench.rounds, 15), samples)
    yield Row(START, "docker", ours, theirs, at_most(ours, 1.1, theirs))
    yield Row(
        "the same, on an image's first use", "docker", first, theirs, at_most(first, 1.3, theirs)
    )
    samples = {"errand": after_thinking, "a warm call": project.echo}
    ours, warm = in_turn(min(bench.rounds, 10), samples)
    name = f"the first call, {THINKING_SECONDS} s after `--warm`"
    yield Row(name, "docker", ours, warm, at_most(ours, 3, warm))


def busybox(place: Site, debian: Workloads) -> Iterator[Row]:
    """Calls need no setting there. Scripts need a lent Python."""
    calls = {
        "`echo`": Workloads.echo,
        "a read": Workloads.read,
        "a write": Workloads.write,
        "a patch": Workloads.patch,
        "a search": Workloads.search,
        "a job's start": Workloads.job,
    }
    scripts = {"`print(1)`": Workloads.print_one, "a script with 20 reads": Workloads.reads}
    lent = f"terminal.guest_python_image={IMAGE}"
    for title, settings, works in ("BusyBox", [], calls), ("BusyBox, lent", [lent], scripts):
        with place.errand(place.new_sandbox(), BUSYBOX, *settings) as agent:
            project = Workloads(agent)
            for name, work in works.items():
                samples: dict[str, Callable[[], float]] = {
                    "errand": partial(work, project),
                    "Debian": partial(work, debian),
                }
                ours, theirs = in_turn(min(place.bench.rounds, 20), samples)
                yield Row(f"{title}: {name}", "docker", ours, theirs, at_most(ours, 1.2, theirs))


def search(place: Site) -> Row:
    """ripgrep is the host's, mounted in the same container, and is timed by the shell there."""
    need("have rg || need_apt ripgrep")
    mount = f"terminal.docker_volumes={json.dumps([program('rg') + ':/usr/bin/rg:ro'])}"
    with place.errand(place.new_sandbox(), mount) as agent:
        agent.shell(f"python3 -c {shlex.quote(script('tree'))} {SEARCHED_FILES}")
        agent.shell("for file in project/*/0/*000.txt; do echo two words >>$file; done; sync")
        wanted = int(agent.shell("grep -rl words project | wc -l"))

        def search_files() -> float:
            result, took = agent.call("search_files", pattern=NO_LITERAL, path="project")
            expect(result["total_count"] == wanted > 0, f"{wanted} lines", result)
            return took

        def ripgrep() -> float:
            command = f"TIMEFORMAT=%R; time rg --line-number '{NO_LITERAL}' project >/tmp/found"
            took, lines = agent.shell(f"{command}; wc -l </tmp/found").split()
            expect(int(lines) == wanted, f"{wanted} lines", lines)
            return float(took) * 1000

        ours, theirs = in_turn(
            min(place.bench.rounds, 15), {"errand": search_files, "`rg`": ripgrep}
        )
    name = f"a search of {SEARCHED_FILES:,} files, with no literal"
    return Row(name, "docker", ours, theirs, at_most(ours, 1.2, theirs))


def idle_memory(place: Site) -> Row:
    """That of every process in a container in which commands, reads and a search have run."""
    with place.errand(sandbox := place.new_sandbox()) as agent:
        project = Workloads(agent)
        for work in project.echo, project.read, project.write, project.search:
            work()
        time.sleep(THINKING_SECONDS)
        pids = run("docker", "top", container(sandbox), "-o", "pid").split()[1:]
        sums = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
        kibibytes = sum(int(text.partition("Pss_Anon:")[2].split()[0]) for text in sums)
    used = Series("errand", [kibibytes * 1024 / 1e6])
    return Row("anonymous MB in an idle container", "docker", used, None, below(used, 2.5, "MB"))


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
            rows = [*calls(bench, project), *busybox(place, project), command_line(place, sandbox)]
            rows += starts(place, project)
        return [*rows, search(place), idle_memory(place), memory(place)]
