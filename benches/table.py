"""Everyday calls, beside Hermes Agent and the floors."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from agents import Agent
from measure import Row, Series, Verdict, at_most, below, expect, faster, say, since, spawn
from sites import Bench, Site, need, program, site
from workloads import Workloads

BACKENDS = ["local", "docker", "ssh", "singularity"]
HERMES_BACKENDS = ["local", "docker", "ssh"]
HERMES = "hermes-agent==0.19.0"
# Hermes joins every second round. Some of its workloads take 20 s, so each has only this long.
HERMES_EVERY = 2
HERMES_MILLISECONDS = 50_000

BASH, PYTHON = "`bash -c true`", "`python3 -c pass`"
START, MEMORY = "start to first result", "peak memory, MB"


@dataclass(frozen=True)
class Workload:
    name: str
    sample: Callable[[Workloads], float]
    # With a floor, the most times that floor; else the least times faster than Hermes.
    goals: dict[str, float]
    floor: str | None = None
    persistent: bool = False


def goals(*factors: float) -> dict[str, float]:
    return dict(zip(BACKENDS, factors, strict=False))


WORKLOADS = [
    Workload("`terminal`, `echo`", Workloads.echo, goals(2.5, 4, 4, 4), BASH),
    Workload("`read_file`, 200 lines", Workloads.read, goals(1, 1, 1, 1), BASH),
    Workload("`write_file`, 10 KB", Workloads.write, goals(2, 2, 2, 2), BASH),
    Workload("`execute_code`, `print(1)`", Workloads.print_one, goals(*[1.5] * 4), PYTHON),
    Workload("`print(1)`, persistent", Workloads.print_one, goals(*[0.25] * 4), PYTHON, True),
    Workload("a script with 20 reads", Workloads.reads, goals(40, 400, 120)),
    Workload("a search and 10 patches", Workloads.patches, goals(35, 200, 60)),
]
START_GOALS = goals(20, 3, 5)
MEMORY_GOAL = 25


def start(launch: Callable[[], Agent]) -> float:
    """From no process and no container to the result of a command."""
    began = time.perf_counter()
    with launch() as agent:
        output = agent.shell("echo ready")
        took = since(began)
    expect(output == "ready", "ready", output)
    return took


class Rival:
    """Hermes, sampled between errand's rounds."""

    def __init__(self, agent: Agent) -> None:
        self.project = Workloads(agent)
        self.workloads = [workload for workload in WORKLOADS if not workload.persistent]
        self.found = {workload.name: Series("Hermes") for workload in self.workloads}
        # The short workloads warm up all that the long ones use.
        for workload in self.workloads:
            if workload.floor:
                workload.sample(self.project)

    def catch_up(self, progress: float) -> None:
        """Samples each workload that has not had more than this share of its time."""
        for workload in self.workloads:
            series = self.found[workload.name]
            if sum(series.samples) <= progress * HERMES_MILLISECONDS:
                series.take(partial(workload.sample, self.project))


def measure_calls(place: Site, rival: Rival | None) -> dict[str, Series]:
    """Each round takes the floors and both agents in turn, so that drift hits them alike."""
    bench, sandbox = place.bench, place.new_sandbox()
    found = {workload.name: Series("errand") for workload in WORKLOADS}
    found |= {name: Series(name) for name in (BASH, PYTHON)}
    with (
        place.errand(sandbox) as plain,
        place.errand(sandbox, "code_execution.persistent=true") as persistent,
    ):
        projects = {False: Workloads(plain), True: Workloads(persistent)}
        steps: list[tuple[Series, Callable[[], float]]] = [
            (found[BASH], partial(spawn, [program("bash"), "-c", "true"], bench.env)),
            (found[PYTHON], projects[False].bare_python),
            *((found[w.name], partial(w.sample, projects[w.persistent])) for w in WORKLOADS),
        ]
        for _, sample in steps:
            sample()
        for number in range(bench.rounds):
            for series, sample in steps:
                series.take(sample)
            if rival and number % HERMES_EVERY == 0:
                rival.catch_up(number / bench.rounds)
        found[MEMORY] = Series("errand", [plain.peak_megabytes()])
    return found


def measure(bench: Bench, backend: str) -> Iterator[Row]:
    with site(bench, backend) as place:
        say(f"Everyday calls on {backend}")
        if bench.with_hermes and backend in HERMES_BACKENDS:
            need(f"need_venv hermes {HERMES}; have rg || need_apt ripgrep")
            with place.hermes() as agent:
                rival = Rival(agent)
                ours = measure_calls(place, rival)
                theirs = {**rival.found, MEMORY: Series("Hermes", [agent.peak_megabytes()])}
            starts = [start(place.hermes) for _ in range(min(bench.rounds, 3))]
            theirs[START] = Series("Hermes", starts)
        else:
            ours, theirs = measure_calls(place, None), {}
        launch = partial(start, lambda: place.errand(place.new_sandbox()))
        ours[START] = Series("errand").fill(min(bench.rounds, 5), launch)

    def row(name: str, verdict: Verdict | None) -> Row:
        return Row(name, backend, ours[name], theirs.get(name), verdict)

    def race(name: str, factors: dict[str, float]) -> Row:
        return row(name, faster(ours[name], factors[backend], theirs[name]) if theirs else None)

    for work in WORKLOADS:
        if work.floor:
            yield row(work.name, at_most(ours[work.name], work.goals[backend], ours[work.floor]))
        else:
            yield race(work.name, work.goals)
    yield race(START, START_GOALS)
    yield row(MEMORY, below(ours[MEMORY], MEMORY_GOAL, "MB"))
    for name in (BASH, PYTHON):
        yield Row(f"floor: {name}", backend, ours[name])


def section(bench: Bench) -> list[Row]:
    chosen = [backend for backend in BACKENDS if backend in bench.backends]
    columns = [list(measure(bench, backend)) for backend in chosen]
    return [row for rows in zip(*columns, strict=True) for row in rows]
