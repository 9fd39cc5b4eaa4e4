"""Measures errand beside its rivals and the floors, and checks every result.

A missed goal is marked in the printed tables. The exit code is 1 only if a result was wrong or a
step failed.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from pathlib import Path

import bulk
import chart
import checkpoints
import confinement
import distance
import documents
import interfaces
import network
import package
import pings
import report
import resident
import rivals
import sandboxes
import service
import table
import workspaces
from measure import Failure, Row, say
from sites import MAKERS, ROOT, Bench

SECTIONS: dict[str, Callable[[Bench], list[Row]]] = {
    module.__name__: module.section
    for module in (
        interfaces,
        table,
        rivals,
        resident,
        distance,
        bulk,
        pings,
        package,
        documents,
        confinement,
        sandboxes,
        service,
        network,
        checkpoints,
        workspaces,
    )
}
PAGE, CHART = ROOT / "docs/performance.md", ROOT / "docs/performance.svg"


def some_of(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(f"{min(unknown)!r} is none of {', '.join(known)}")
        return text.split(",")

    return parse


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("give a whole number, 1 or more")
    return int(text)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    for flag, known in (("--sections", SECTIONS), ("--backends", MAKERS)):
        names = ",".join(known)
        add(flag, type=some_of(known), default=names, metavar="A,B", help=f"some of {names}")
    add("--rounds", type=count, default=40, help="samples of a quick workload (default: 40)")
    add("--scale", type=count, default=1, help="multiplies the sizes of copies and downloads")
    add("--binary", type=Path, help="an errand to measure, in place of a new build")
    add("--no-hermes", action="store_true", help="leaves out Hermes Agent and the goals it sets")
    add("--docs", action="store_true", help="writes the tables and the chart into docs/")
    args = parser.parse_args()
    is_whole = set(args.backends) == set(MAKERS) and set(args.sections) == set(SECTIONS)
    if args.docs and (args.no_hermes or not is_whole):
        parser.error("--docs needs every section, every backend, and Hermes")
    if args.binary and not (args.binary.is_file() and os.access(args.binary, os.X_OK)):
        parser.error(f"{args.binary} is not a program")
    return args


def build() -> Path:
    say("Building errand")
    argv = "cargo build --release --locked --bin errand"
    argv += " --message-format=json-render-diagnostics"
    done = subprocess.run(argv.split(), cwd=ROOT, stdout=subprocess.PIPE)
    if done.returncode:
        raise Failure("the build failed")
    made = (json.loads(line).get("executable") for line in done.stdout.splitlines())
    return Path(next(filter(None, made)))


def table_of(name: str, rows: list[Row], goals: bool) -> str:
    return report.across(rows) if name == "interfaces" else report.markdown(rows, goals)


def publish(sections: dict[str, list[Row]], steal: str) -> None:
    report.splice(PAGE, "machine", f"{report.machine()} {steal}")
    for name, rows in sections.items():
        report.splice(PAGE, name, table_of(name, rows, goals=False))
    CHART.write_text(chart.draw([row for rows in sections.values() for row in rows]))


def main() -> None:
    args = arguments()
    binary = args.binary.resolve() if args.binary else build()
    cache, began = Path(os.environ["ERRAND_TEST_CACHE"]), time.monotonic()
    sections: dict[str, list[Row]] = {}
    first_ticks = report.cpu_ticks()
    print(report.machine(), "Times are in ms.", flush=True)
    # /tmp is often in memory, where files cost less than a project's do.
    with tempfile.TemporaryDirectory(prefix="eb-", dir="/var/tmp") as scratch:
        choices = args.backends, args.rounds, not args.no_hermes, args.scale
        bench = Bench(binary, cache, Path(scratch), *choices)
        for name in args.sections:
            ticks = report.cpu_ticks()
            if rows := SECTIONS[name](bench):
                sections[name], text = rows, table_of(name, rows, goals=True)
                print(f"\n## {name}\n\n{text}\n\n{report.steal_since(ticks)}\n", flush=True)
    if args.docs:
        publish(sections, report.steal_since(first_ticks))
    verdicts = [row.verdict.holds for rows in sections.values() for row in rows if row.verdict]
    print(
        f"{sum(verdicts)} of {len(verdicts)} goals hold. It took {time.monotonic() - began:.0f} s."
    )


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except Failure as failure:
        sys.exit(f"scripts/bench: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)
