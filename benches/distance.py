"""Calls over SSH with a 40 ms round trip, counted in round trips."""

from collections.abc import Callable
from functools import partial

from agents import Agent
from measure import Row, Series, Verdict, expect, say
from proxy import delayed
from sites import Bench, site
from workloads import Workloads, check_page

ROUND_TRIP_MS = 40
PARALLEL = 20
BULK_BYTES = 12_000_000


def about(series: Series, trips: int) -> Verdict:
    taken = series.median / ROUND_TRIP_MS
    return Verdict(f"about {trips} (under {trips}.5)", f"{taken:.2f} trips", taken < trips + 0.5)


def parallel_reads(agent: Agent) -> float:
    numbers = [agent.begin("read_file", path="project/0.txt") for _ in range(PARALLEL)]
    results, took = agent.together(numbers)
    for result in results:
        check_page(result)
    return took


def parallel_commands(agent: Agent) -> float:
    words = [str(number) for number in range(PARALLEL)]
    results, took = agent.together([agent.begin("terminal", command=f"echo {w}") for w in words])
    expect([result["output"] for result in results] == words, "each its own word", results)
    return took


def during_upload(project: Workloads) -> list[float]:
    content = ("x" * 99 + "\n") * (BULK_BYTES // 100)
    bulk = project.agent.begin("write_file", path="bulk.txt", content=content)
    samples = reads_until(project, bulk)
    result, _ = project.agent.finish(bulk)
    expect(result["bytes_written"] == BULK_BYTES, "the whole upload", result)
    return samples


def during_download(project: Workloads) -> list[float]:
    bulk = project.agent.begin("terminal", command=f"head -c {BULK_BYTES // 3} bulk.txt; echo end")
    samples = reads_until(project, bulk)
    result, _ = project.agent.finish(bulk)
    expect(result["output"].endswith("x\nend"), "the whole output", result["output"][-100:])
    return samples


def reads_until(project: Workloads, bulk: int) -> list[float]:
    samples = []
    while bulk not in project.agent.arrived:
        samples.append(project.read())
    return samples


def section(bench: Bench) -> list[Row]:
    if "ssh" not in bench.backends:
        return []
    say(f"SSH with a round trip of {ROUND_TRIP_MS} ms")
    with (
        site(bench, "ssh") as place,
        delayed(int(place.settings["ssh_port"]), ROUND_TRIP_MS / 1000) as port,
        place.at_port(port).errand("default") as agent,
    ):
        project, rounds = Workloads(agent), min(bench.rounds, 15)
        plan: list[tuple[str, int, Callable[[], float]]] = [
            ("`terminal`, `echo`", 1, project.echo),
            ("`read_file`", 1, project.read),
            ("`write_file`", 1, project.write),
            ("`patch`", 2, project.patch),
            ("a script's `read_file`", 2, lambda: project.calls(1)[0]),
            (f"{PARALLEL} reads at once", 1, partial(parallel_reads, agent)),
            (f"{PARALLEL} commands at once", 1, partial(parallel_commands, agent)),
        ]
        found = [(name, trips, Series("errand").fill(rounds, take)) for name, trips, take in plan]
        for name, during in (("an upload", during_upload), ("a flood of output", during_download)):
            samples = [took for _ in range(min(rounds, 3)) for took in during(project)]
            found.append((f"a read during {name}", 1, Series("errand", samples)))
    return [Row(name, "ssh", series, None, about(series, trips)) for name, trips, series in found]
