"""Sandboxes of `terminal.confined_image`, beside Docker on the same image."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

from measure import Row, Series, at_most, below, expect, faster, in_turn, run, say, since, timed
from sites import ROOT, Bench, await_success, prepare, program

sys.path.append(str(ROOT / "python"))
import errand

IMAGE = "errand-test:debian"
MANY, FORKS, IDLE = 200, 16, 1000
AT_ONCE = 4 * (os.cpu_count() or 1)
# The files of a virtual environment: many small ones, and a few large libraries.
INSTALL = """
import os
for number in range(5000):
    os.makedirs(f"/opt/env/{number // 20}", exist_ok=True)
    size = 10_000_000 if number % 500 == 0 else 20_000
    with open(f"/opt/env/{number // 20}/{number}", "wb") as file:
        file.write(os.urandom(size))
"""
LAST_FILE = ["wc", "-c", "/opt/env/249/4999"]


@contextlib.contextmanager
def fastest_engine(bench: Bench) -> Iterator[dict[str, str]]:
    """The variables for an engine that stores images on overlay2. If the usual one does not, and
    this is root, they are for a second one."""
    driver = run("docker", "info", "--format", "{{.Driver}}", env=bench.env).strip()
    dockerd = shutil.which("dockerd", path=f"{os.environ['PATH']}:/usr/sbin")
    if driver in ("overlay2", "overlayfs") or os.geteuid() or not dockerd:
        yield bench.env
        return
    home = bench.directory()
    host = f"unix://{home}/socket"
    (home / "config").write_text("{}")
    flags = [f"--{name}={home}/{name}" for name in ("data-root", "exec-root", "pidfile")]
    flags += [f"--config-file={home}/config", f"--host={host}", "--storage-driver=overlay2"]
    flags += ["--bridge=none", "--iptables=false", f"--containerd-namespace={bench.name()}"]
    quiet = subprocess.DEVNULL
    # In the machine's own network namespace, it would delete the usual engine's bridge.
    argv = ["unshare", "--net", dockerd, *flags]
    with subprocess.Popen(argv, stdout=quiet, stderr=quiet) as daemon:
        try:
            await_success("docker", "--host", host, "info")
            run("docker", "save", "--output", home / "image", IMAGE, env=bench.env)
            run("docker", "--host", host, "load", "--input", home / "image")
            yield bench.env | {"DOCKER_HOST": host}
        finally:
            daemon.terminate()


class Race:
    def __init__(self, bench: Bench, env: dict[str, str]) -> None:
        self.bench, self.env = bench, env
        self.settings = {
            "terminal.backend": "confined",
            "terminal.confined_image": IMAGE,
            "terminal.container_mode": "image",
            "terminal.container_persistent": "false",
        }

    def docker(self, *words: str) -> str:
        return run(program("docker"), *words, env=self.env).strip()

    def docker_run(self, *_: object) -> None:
        said = self.docker("run", "--rm", "--network=none", IMAGE, "echo", "ready")
        expect(said == "ready", "ready", said)

    def session(self) -> errand.AsyncSession:
        return errand.AsyncSession({}, overrides=self.settings)

    def until_output(self, *argv: str | Path) -> float:
        began = time.perf_counter()
        with subprocess.Popen(argv, env=self.env, stdout=subprocess.PIPE) as child:
            said = child.stdout and child.stdout.readline()
            took = since(began)
        expect(said == b"ready\n", "ready", said)
        return took

    def from_python(self) -> float:
        began = time.perf_counter()
        with errand.Session({}, overrides=self.settings) as session:
            said = session.exec(["echo", "ready"]).stdout
            took = since(began)
        expect(said == b"ready\n", "ready", said)
        return took

    def starts(self) -> Iterator[Row]:
        flags = [f"--set={name}={value}" for name, value in self.settings.items()]
        own = [str(self.bench.binary), *flags, "exec", "echo", "ready"]
        rival = [program("docker"), "run", "--rm", "--network=none", IMAGE, "echo", "ready"]
        ours, python, theirs = in_turn(
            min(self.bench.rounds, 20),
            {
                "errand": lambda: self.until_output(*own),
                "from Python": self.from_python,
                "`docker run`": lambda: self.until_output(*rival),
            },
        )
        name = "from no process to a command's output"
        yield Row(name, "confined_image", ours, theirs, at_most(ours, 0.1, theirs))
        yield Row(
            "the same, from Python", "confined_image", python, theirs, below(python, 24, "ms")
        )

    def many(self) -> Row:
        async def use(turn: asyncio.Semaphore) -> None:
            async with turn, self.session() as session:
                said = (await session.exec(["echo", "ready"])).stdout
                expect(said == b"ready\n", "ready", said)

        async def use_all() -> None:
            turn = asyncio.Semaphore(AT_ONCE)
            await asyncio.gather(*(use(turn) for _ in range(MANY)))

        ours = Series("errand", [timed(lambda: asyncio.run(use_all()))])
        with ThreadPoolExecutor(AT_ONCE) as pool:
            theirs = Series("Docker", [timed(lambda: list(pool.map(self.docker_run, range(MANY))))])
        name = f"{MANY} sandboxes, each made, used once and closed"
        return Row(name, "confined_image", ours, theirs, faster(ours, 10, theirs))

    async def our_forks(self) -> float:
        async def fork() -> errand.AsyncSession:
            child = await parent.fork()
            said = (await child.exec(LAST_FILE)).stdout
            expect(said.startswith(b"20000 "), "the installed file", said)
            return child

        async with self.session() as parent:
            await parent.exec(["python3", "-c", INSTALL])
            os.sync()
            began = time.perf_counter()
            forks = await asyncio.gather(*(fork() for _ in range(FORKS)))
            took = since(began)
            await asyncio.gather(*(it.close() for it in forks))
        return took

    def their_forks(self) -> float:
        name = self.bench.name()
        start = ["run", "--detach", "--network=none", "--label", name]

        def fork(_: int) -> None:
            said = self.docker("exec", self.docker(*start, name, "sleep", "600"), *LAST_FILE)
            expect(said.startswith("20000 "), "the installed file", said)

        try:
            parent = self.docker(*start, IMAGE, "sleep", "600")
            self.docker("exec", parent, "python3", "-c", INSTALL)
            os.sync()
            began = time.perf_counter()
            self.docker("commit", parent, name)
            with ThreadPoolExecutor(FORKS) as pool:
                list(pool.map(fork, range(FORKS)))
            return since(began)
        finally:
            self.docker(
                "rm", "--force", *self.docker("ps", "-aq", f"--filter=label={name}").split()
            )
            self.docker("rmi", "--force", name)

    def forks(self) -> Row:
        ours, theirs = Series("errand"), Series("`docker commit` and containers")
        for _ in range(min(self.bench.rounds, 3)):
            ours.take(lambda: asyncio.run(self.our_forks()))
            theirs.take(self.their_forks)
        name = f"{FORKS} forks after installing 200 MB, with the snapshot"
        return Row(name, "confined_image", ours, theirs, at_most(ours, 0.1, theirs))

    async def idle(self) -> Row:
        """All that the machine loses counts: the kernel's memory, errand's and Python's too."""
        before, sessions = available_megabytes(), list[errand.AsyncSession]()
        try:
            while len(sessions) < IDLE and available_megabytes() > before / 2:
                sessions += (batch := [self.session() for _ in range(20)])
                results: list[Any] = await asyncio.gather(
                    *(it.call("terminal", {"command": "echo ready"}) for it in batch)
                )
                expect(all(it.get("output") == "ready" for it in results), "ready", results)
            await asyncio.sleep(2)
            each = Series("errand", [(before - available_megabytes()) / len(sessions)])
        finally:
            await asyncio.gather(*(it.close() for it in sessions))
        name = f"{len(sessions):,} idle sandboxes, MB for each"
        return Row(name, "confined_image", each, None, below(each, 6, "MB"))


def available_megabytes() -> float:
    text = Path("/proc/meminfo").read_text()
    return int(text.partition("MemAvailable:")[2].split()[0]) * 1024 / 1e6


def section(bench: Bench) -> list[Row]:
    if "docker" not in bench.backends:
        return []
    prepare("docker")
    say("Sandboxes of an image, beside Docker")
    with (
        fastest_engine(bench) as env,
        mock.patch.dict(os.environ, env, ERRAND_BINARY=str(bench.binary), clear=True),
    ):
        race = Race(bench, env)
        return [*race.starts(), race.many(), race.forks(), asyncio.run(race.idle())]
