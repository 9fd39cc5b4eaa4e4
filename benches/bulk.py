"""`errand cp` beside scp and `docker cp`, search beside ripgrep, and how their costs grow."""

import os
import shlex
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from agents import Agent
from measure import Row, Series, Verdict, at_most, expect, run, say, timed
from resident import container
from sites import Bench, need, program, site

FILE_BYTES, SMALL_FILES, SEARCHED_FILES = 10**9, 10_000, 50_000
# One file in this many holds what is searched for.
RARITY = 500
# Ten times the work may cost this much more, and still count as linear.
LINEAR = 12
STREAM = "`docker exec … cat`"

# The checksum of a file's content, or of the names and contents of a tree.
DIGEST = (
    "if [ -d {0} ]; then (cd {0} && find . -type f | LC_ALL=C sort | xargs cksum | cksum); "
    "else cksum <{0}; fi"
)


def make_file(path: Path, size: int) -> None:
    block = os.urandom(10**7)
    with path.open("wb") as file:
        for _ in range(size // len(block)):
            file.write(block)


def make_tree(root: Path, count: int) -> None:
    """Files of about 2 KB, a hundred to a directory."""
    body = "".join(f"let value_{line} = compute(input, {line}); // usual\n" for line in range(48))
    for number in range(count):
        directory = root / str(number // 10_000) / str(number // 100 % 100)
        if number % 100 == 0:
            directory.mkdir(parents=True)
        needle = "" if number % RARITY else f"fn needle_{number}() {{}}\n"
        (directory / f"{number}.txt").write_text(f"// {number}\n{body}{needle}")


def digest(path: Path) -> str:
    return run("sh", "-c", DIGEST.format(shlex.quote(str(path)))).strip()


def growth(small: Series, large: Series) -> Verdict:
    ratio = large.median / small.median
    return Verdict(f"≤ {LINEAR} × a tenth", f"{ratio:.1f} × a tenth", ratio <= LINEAR)


@dataclass(frozen=True)
class Load:
    name: str
    path: Path
    digest: str


@dataclass(frozen=True)
class Copier:
    """A program that copies, and what it puts before a path on the target."""

    name: str
    argv: list[str]
    prefix: str


def there_and_back(bench: Bench, agent: Agent, copier: Copier, load: Load) -> tuple[float, float]:
    far, near = agent.shell("pwd") + "/copy", bench.directory() / "copy"
    copy = partial(run, *copier.argv, env=bench.env)
    up = timed(lambda: copy(load.path, copier.prefix + far))
    arrived = agent.shell(DIGEST.format("copy"))
    down = timed(lambda: copy(copier.prefix + far, near))
    returned = digest(near)
    expect(arrived == returned == load.digest, f"a true copy by {copier.name}", (arrived, returned))
    agent.shell("rm -r copy")
    shutil.rmtree(near.parent)
    return up, down


def bare_stream(bench: Bench, agent: Agent, sandbox: str, load: Load) -> tuple[float, float]:
    """A floor: the file through `docker exec` and `cat`, up and down."""
    far, near = agent.shell("pwd") + "/copy", bench.directory() / "copy"
    enter = [program("docker"), "exec", "-i", container(sandbox)]
    shell = partial(run, "sh", "-c", env=bench.env)
    up = timed(lambda: shell('"$@" <"$0"', load.path, *enter, "sh", "-c", 'cat >"$0"', far))
    down = timed(lambda: shell('"$@" >"$0"', near, *enter, "cat", far))
    expect(digest(near) == load.digest, "a true copy by cat", digest(near))
    agent.shell("rm copy")
    shutil.rmtree(near.parent)
    return up, down


def copies(bench: Bench, backend: str, loads: list[tuple[Load, Load]]) -> Iterator[Row]:
    """The container is running already. Over SSH, each copy logs in."""
    say(f"Copies on {backend}")
    with site(bench, backend) as place, place.errand(sandbox := place.new_sandbox()) as agent:
        agent.shell("true")
        ours = Copier("errand", [*place.command(sandbox), "cp"], ":")
        if backend == "docker":
            theirs = Copier("`docker cp`", [program("docker"), "cp"], container(sandbox) + ":")
        else:
            theirs = Copier("`scp`", [f"{place.tools}/scp", "-qr"], "127.0.0.1:")
        for load, tenth in loads:
            plan = [(ours, load), (theirs, load), (Copier("a tenth", ours.argv, ":"), tenth)]
            steps = [(one.name, partial(there_and_back, bench, agent, one, of)) for one, of in plan]
            if backend == "docker" and load.path.is_file():
                steps.append((STREAM, partial(bare_stream, bench, agent, sandbox, load)))
            rounds = [[copy() for _, copy in steps] for _ in range(min(bench.rounds, 3))]
            for way, direction in enumerate(("up", "down")):
                full, other, small, *floors = (
                    Series(name, [times[step][way] for times in rounds])
                    for step, (name, _) in enumerate(steps)
                )
                name = f"{load.name}, {direction}"
                yield Row(name, backend, full, other, at_most(full, 1, other))
                yield Row(f"{name}: growth", backend, full, small, growth(small, full))
                yield from (Row(f"floor: {STREAM}, {direction}", backend, one) for one in floors)


def searches(bench: Bench) -> Iterator[Row]:
    say("Searches")
    need("have rg || need_apt ripgrep")
    count, root, pattern = SEARCHED_FILES * bench.scale, bench.directory(), r"needle_\d+"
    make_tree(root / "full", count)
    make_tree(root / "tenth", count // 10)
    os.sync()

    def search(tree: str, files: int) -> float:
        result, took = agent.call("search_files", pattern=pattern, path=str(root / tree))
        expect(result["total_count"] == files // RARITY, "every needle", result)
        return took

    def ripgrep() -> float:
        lines: list[str] = []
        argv = [program("rg"), "--line-number", pattern, str(root / "full")]
        took = timed(lambda: lines.extend(run(*argv, env=bench.env).splitlines()))
        expect(len(lines) == count // RARITY, "every needle", lines)
        return took

    full, other, small = Series("errand"), Series("`rg`"), Series("a tenth")
    steps: list[tuple[Series, Callable[[], float]]] = [
        (full, partial(search, "full", count)),
        (other, ripgrep),
        (small, partial(search, "tenth", count // 10)),
    ]
    with site(bench, "local") as place, place.errand("default") as agent:
        for _, sample in steps:
            sample()
        for _ in range(min(bench.rounds, 10)):
            for series, sample in steps:
                series.take(sample)
    shutil.rmtree(root)
    name = f"`search_files`, {count:,} files"
    yield Row(name, "local", full, other, at_most(full, 1.3, other))
    yield Row(f"{name}: growth", "local", full, small, growth(small, full))


def section(bench: Bench) -> list[Row]:
    def with_a_tenth(name: str, make: Callable[[Path, int], None], size: int) -> tuple[Load, Load]:
        full, tenth = bench.directory() / "load", bench.directory() / "load"
        make(full, size)
        make(tenth, size // 10)
        return Load(name, full, digest(full)), Load(name, tenth, digest(tenth))

    rows: list[Row] = []
    if chosen := [backend for backend in ("docker", "ssh") if backend in bench.backends]:
        files = SMALL_FILES * bench.scale
        loads = [
            with_a_tenth(f"{bench.scale} GB", make_file, FILE_BYTES * bench.scale),
            with_a_tenth(f"{files:,} files", make_tree, files),
        ]
        os.sync()
        rows += [row for backend in chosen for row in copies(bench, backend, loads)]
    if "local" in bench.backends:
        rows += searches(bench)
    return rows
