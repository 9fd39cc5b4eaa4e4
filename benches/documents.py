"""What it costs to read a page, a PDF and a notebook, at a usual size and at ten times that."""

import contextlib
import functools
import http.server
import itertools
import json
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from agents import Errand
from measure import Row, Series, at_most, expect, in_turn, run, timed
from sites import Bench, need, program

PAGE = "bzip2-doc/usr/share/doc/bzip2/manual.html"
PDF = "r-doc-pdf/usr/share/R/doc/manual/R-data.pdf"
CELLS = 100
# Makes one call, and gives the milliseconds that it took.
Work = Callable[[Errand], float]


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def start(bench: Bench) -> Errand:
    settings = ["--set=terminal.backend=local", '--set=web.private_hosts=["127.0.0.1"]']
    return Errand([bench.binary, *settings], bench.env, bench.directory())


def peak_megabytes(bench: Bench, work: Work) -> float:
    """What one call adds to a new errand's peak, with the peak of its parser's process."""
    parsers, done = [0.0], threading.Event()
    with start(bench) as agent:
        idle, tasks = agent.peak_megabytes(), Path(f"/proc/{agent.child.pid}/task")

        def watch() -> None:
            while not done.wait(0.0005):
                with contextlib.suppress(OSError, IndexError):
                    children = " ".join(it.read_text() for it in tasks.glob("*/children"))
                    for child in (Path("/proc", pid) for pid in children.split()):
                        if b"--errand-parser" in (child / "cmdline").read_bytes():
                            peak = (child / "status").read_text().partition("VmHWM:")[2]
                            parsers.append(int(peak.split()[0]) * 1024 / 1e6)

        watcher = threading.Thread(target=watch)
        watcher.start()
        work(agent)
        done.set()
        watcher.join()
        return agent.peak_megabytes() - idle + max(parsers)


def growth(bench: Bench, agent: Errand, name: str, usual: Work, larger: Work) -> Iterator[Row]:
    both, rounds = {"the usual size": usual, "errand": larger}, min(bench.rounds, 15)
    times: dict[str, Callable[[], float]] = {
        size: functools.partial(work, agent) for size, work in both.items()
    }
    small, large = in_turn(rounds, times)
    yield Row(f"{name}, ten times as large", "local", large, small, at_most(large, 10, small))
    peaks: dict[str, Callable[[], float]] = {
        size: functools.partial(peak_megabytes, bench, work) for size, work in both.items()
    }
    small, large = in_turn(min(rounds, 3), peaks)
    yield Row("the same, in MB of memory", "local", large, small, at_most(large, 10, small))


def page(bench: Bench, directory: Path, port: int, copies: int) -> Work:
    head, mark, body = (bench.cache / "manuals" / PAGE).read_bytes().partition(b"<body")
    (directory / f"{copies}.html").write_bytes(head + (mark + body) * copies)

    def work(agent: Errand) -> float:
        result, took = agent.call("web_extract", urls=[f"http://127.0.0.1:{port}/{copies}.html"])
        expect(result["results"][0].get("total_chars", 0) > 50_000 * copies, "all of it", result)
        return took

    return work


def first_read(path: Path, least_lines: int) -> Work:
    """White space at the end makes each read's file a new one to errand."""

    def work(agent: Errand) -> float:
        with path.open("ab") as file:
            file.write(b"\n")
        result, took = agent.call("read_file", path=str(path))
        expect(result["total_lines"] >= least_lines, "all of it", result)
        return took

    return work


def pdf(bench: Bench, directory: Path, copies: int) -> Path:
    path = directory / f"{copies}.pdf"
    run(program("pdfunite"), *[bench.cache / "manuals" / PDF] * copies, path)
    return path


def notebook(directory: Path, copies: int) -> Path:
    def cell(number: int) -> dict[str, object]:
        lines = [f"value_{number}_{line} = compute(data, {line})\n" for line in range(10)]
        picture = {"output_type": "display_data", "data": {"image/svg+xml": "<g/>" * 2000}}
        outputs = [{"output_type": "stream", "name": "stdout", "text": lines}, picture]
        return {"cell_type": "code", "metadata": {}, "outputs": outputs, "source": lines}

    path = directory / f"{copies}.ipynb"
    cells = list(map(cell, range(CELLS * copies)))
    path.write_text(json.dumps({"cells": cells, "nbformat": 4}, indent=1))
    return path


def patch(path: Path) -> Work:
    names = itertools.pairwise(itertools.cycle(["value_50_5 ", "other_50_5 "]))

    def work(agent: Errand) -> float:
        old, new = next(names)
        return agent.call("patch", path=str(path), old_string=old, new_string=new)[1]

    return work


def pdfs(bench: Bench, agent: Errand, directory: Path) -> Iterator[Row]:
    usual, larger = pdf(bench, directory, 1), pdf(bench, directory, 10)
    yield from growth(bench, agent, "a PDF", first_read(usual, 1000), first_read(larger, 10_000))
    both: dict[str, Callable[[], float]] = {
        "errand": functools.partial(first_read(usual, 1000), agent),
        "`pdftotext`": lambda: timed(lambda: run(program("pdftotext"), usual, "-")),
    }
    ours, theirs = in_turn(min(bench.rounds, 15), both)
    yield Row("the usual PDF", "local", ours, theirs, at_most(ours, 0.5, theirs))
    offsets = itertools.cycle(range(501, 10_000, 500))
    later = Series("errand").fill(
        bench.rounds, lambda: agent.call("read_file", path=str(larger), offset=next(offsets))[1]
    )
    yield Row("a later read of the large PDF", "local", later)


def section(bench: Bench) -> list[Row]:
    if "local" not in bench.backends:
        return []
    need("scripts/setup/00-packages.sh documents; scripts/setup/85-documents.sh")
    directory = bench.directory()
    handler = functools.partial(Quiet, directory=str(directory))
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server, start(bench) as agent:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        pages = (page(bench, directory, server.server_port, copies) for copies in (1, 10))
        rows = [*growth(bench, agent, "a page", *pages), *pdfs(bench, agent, directory)]
        server.shutdown()
        notebooks = [notebook(directory, copies) for copies in (1, 10)]
        rows += growth(
            bench, agent, "a notebook", *(first_read(it, 20 * CELLS) for it in notebooks)
        )
        rows += growth(bench, agent, "a `patch` of a notebook", *map(patch, notebooks))
    return rows
