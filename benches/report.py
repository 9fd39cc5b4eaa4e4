"""Rows as Markdown, for the terminal and for the documentation."""

import os
import platform
import re
from pathlib import Path

from measure import Failure, Row, Series, figure


def cell(series: Series | None) -> str:
    if not series:
        return ""
    name = "" if series.name == "Hermes" else f"{series.name}: "
    return name + figure(series.median)


def markdown(rows: list[Row], goals: bool) -> str:
    others = {row.other.name for row in rows if row.other}
    beside = "Hermes" if others == {"Hermes"} else "Beside"
    lines = [["Workload", "Backend", "Median", "p99", beside, "Goal", "Result"]]
    for before, row in zip([None, *rows], rows, strict=False):
        name = "" if before and before.workload == row.workload else row.workload
        tail = figure(row.ours.p99) if len(row.ours.samples) > 1 else ""
        goal = result = ""
        if row.verdict:
            goal, result = row.verdict.goal if goals else "", row.verdict.reached
            result = f"**{result}, missed**" if goals and not row.verdict.holds else result
            # With no goal beside it, the median in its unit would say nothing new.
            result = "" if not goals and result.split()[0] == figure(row.ours.median) else result
        median = figure(row.ours.median)
        lines.append([name, row.backend, median, tail, cell(row.other), goal, result])
    return aligned(lines, ["Median", "p99", "Hermes"])


def across(rows: list[Row]) -> str:
    """A table of medians, with a line for each workload and a column for each series."""
    names = list(dict.fromkeys(row.ours.name for row in rows))
    lines: dict[str, list[str]] = {}
    for row in rows:
        lines.setdefault(row.workload, [row.workload]).append(figure(row.ours.median))
    return aligned([["Workload", *names], *lines.values()], names)


def aligned(lines: list[list[str]], figures: list[str]) -> str:
    """Leaves out the empty columns. Those with a title in `figures` are aligned to the right."""
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    padded = []
    for title, *cells in columns:
        width = max(map(len, [title, *cells]))
        if title in figures:
            rule = "-" * (width - 1) + ":"
            padded.append([text.rjust(width) for text in (title, rule, *cells)])
        else:
            padded.append([text.ljust(width) for text in (title, "-" * width, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    kernel = ".".join(platform.release().split(".")[:2])
    system = platform.freedesktop_os_release().get("PRETTY_NAME", "Linux")
    return (
        f"Measured on {cores} cores ({model[1] if model else platform.machine()}) with "
        f"{memory:.0f} GiB of memory, under {system} and Linux {kernel}."
    )


def cpu_ticks() -> tuple[int, int]:
    """The CPU time used since boot, and the time that was wanted but went to other machines."""
    fields = map(int, Path("/proc/stat").read_text().split()[1:9])
    user, nice, system, _idle, _iowait, irq, softirq, steal = fields
    return user + nice + system + irq + softirq, steal


def steal_since(ticks: tuple[int, int]) -> str:
    used, stolen = (now - then for now, then in zip(cpu_ticks(), ticks, strict=True))
    return f"Steal time: {stolen / max(used + stolen, 1):.0%} of the CPU time wanted."


def splice(page: Path, name: str, text: str) -> None:
    """Replaces what stands between `<!-- NAME -->` and `<!-- /NAME -->`."""
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = page.read_text().partition(opening)
    _, found, after = rest.partition(closing)
    if not found:
        raise Failure(f"{page} has no {opening} and {closing}: put them back")
    page.write_text(f"{before}{opening}\n\n{text}\n\n{closing}{after}")
