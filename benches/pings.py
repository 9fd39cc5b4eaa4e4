"""How long an MCP ping waits while errand does its heaviest work."""

import shlex
import time
from collections.abc import Iterator

from agents import Agent, Object
from measure import Row, Series, Verdict, expect, figure, say
from sites import Bench, site

LIMIT_MS = 100
REPEATS = 3
BLOCK = "def step_%d(value):\n    total = value + %d\n    return total * 2\n\n"
FILES = f"""
open("code.py", "w").write("".join({BLOCK!r} % (n, n) for n in range(9000)))
open("empty.txt", "w").write("\\n" * 15_000_000 + "word\\n")
open("line.txt", "w").write("token " * 120_000 + "123456789\\n")
"""


def inexact_hunks() -> str:
    """Each has lost the file's indentation."""
    hunks = (
        f"@@\n def step_{n}(value):\n-total = value + {n}\n+total = value - {n}\n"
        " return total * 2\n"
        for n in range(0, 9000, 36)
    )
    return f"*** Begin Patch\n*** Update File: code.py\n{''.join(hunks)}*** End Patch"


# The tool, its arguments, and the key that is true of a right result.
WORK: dict[str, tuple[str, Object, str]] = {
    "a patch of 250 inexact hunks, 0.6 MB": (
        "patch",
        {"mode": "patch", "patch": inexact_hunks()},
        "success",
    ),
    "a patch after 15 million lines": (
        "patch",
        {"path": "empty.txt", "old_string": "word", "new_string": "other"},
        "success",
    ),
    "a slow pattern in a line of 0.7 MB": (
        "search_files",
        {"pattern": r".{0,200}token.{0,200}\d{9}", "path": "line.txt"},
        "total_count",
    ),
}


def pings_during(agent: Agent, tool: str, arguments: Object, key: str) -> Iterator[float]:
    agent.shell(f"python3 -c {shlex.quote(FILES)}")
    call = agent.begin(tool, **arguments)
    while call not in agent.arrived:
        yield agent.receive(agent.send("ping", {}))[1]
        time.sleep(0.002)
    result, _ = agent.finish(call)
    expect(result.get(key), f"a true {key}", result)


def measure(bench: Bench, backend: str) -> Iterator[Row]:
    say(f"Pings on {backend}")
    with site(bench, backend) as place, place.errand(place.new_sandbox()) as agent:
        agent.shell("mkdir pings && cd pings")
        for name, work in WORK.items():
            pings = [took for _ in range(REPEATS) for took in pings_during(agent, *work)]
            worst = max(pings)
            verdict = Verdict(f"all ≤ {LIMIT_MS} ms", f"{figure(worst)} ms", worst <= LIMIT_MS)
            yield Row(name, backend, Series("errand", pings), None, verdict)


def section(bench: Bench) -> list[Row]:
    chosen = [backend for backend in ("local", "docker") if backend in bench.backends]
    return [row for backend in chosen for row in measure(bench, backend)]
