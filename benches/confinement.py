"""What the confined backend costs beside sandlock."""

import json
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

from measure import Row, Series, at_most, expect, in_turn, since, timed
from sites import ROOT, Bench, Site, need, program
from workloads import Workloads

SANDLOCK = "sandlock==0.9.0"


def commands(place: Site) -> Iterator[Row]:
    bench = place.bench
    need(f"need_venv sandlock {SANDLOCK}")
    argv = [f"{bench.cache}/sandlock/bin/python", "-P", f"{ROOT}/benches/sandlock_server.py"]
    pipe = subprocess.PIPE
    rival = subprocess.Popen(
        argv, env=bench.env, cwd=bench.directory(), stdin=pipe, stdout=pipe, text=True
    )

    def under_sandlock() -> float:
        assert rival.stdin and rival.stdout
        print("echo hello", file=rival.stdin, flush=True)
        took, output = json.loads(rival.stdout.readline() or '[0, "its end"]')
        expect(output == "hello\n", "hello from sandlock", output)
        return float(took)

    with rival, place.errand("default") as agent:
        echo = Workloads(agent).echo
        ours, theirs = Series("errand").fill(0, echo), Series("sandlock").fill(0, under_sandlock)
        for _ in range(bench.rounds):
            ours.take(echo)
            theirs.take(under_sandlock)
    yield Row("`terminal`, `echo`", "confined", ours, theirs, at_most(ours, 0.5, theirs))

    def start() -> float:
        with ExitStack() as cleanup:
            return timed(lambda: cleanup.enter_context(place.errand("default")).shell("true"))

    yield Row("start to first result", "confined", Series("errand").fill(5, start))


def one_shot(place: Site, directories: int) -> Row:
    """From no process to the output, and the end, of one that runs `echo` in a new sandbox."""
    project = place.bench.directory()
    for index in range(directories):
        directory = project / str(index // 100) / str(index)
        directory.mkdir(parents=True)
        for name in "abcdefgh":
            (directory / name).touch()
    plain = "--unshare-all --die-with-parent --ro-bind / / --dev /dev --proc /proc --tmpfs /tmp"
    bubblewrap = [program("bwrap"), *plain.split(), "--bind", str(project), str(project)]

    def sample(*argv: str) -> float:
        began = time.perf_counter()
        done = subprocess.run(
            argv, env=place.bench.env, cwd=project, capture_output=True, stdin=subprocess.DEVNULL
        )
        took = since(began)
        expect(done.stdout == b"hello\n", "hello", done)
        return took

    samples: dict[str, Callable[[], float]] = {
        "errand": partial(sample, *place.command("default"), "exec", "echo", "hello"),
        "bubblewrap": partial(sample, *bubblewrap, "echo", "hello"),
    }
    ours, theirs = in_turn(place.bench.rounds, samples)
    name = (
        f"the same, {directories:,} directories"
        if directories
        else "`errand exec`, from no process"
    )
    return Row(name, "confined", ours, theirs, at_most(ours, 4, theirs))


def section(bench: Bench) -> list[Row]:
    if "local" not in bench.backends:
        return []
    need("scripts/setup/00-packages.sh confined")
    place = Site(bench, {"backend": "confined"})
    return [*commands(place), one_shot(place, 0), one_shot(place, 10_000)]
