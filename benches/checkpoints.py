"""What a checkpoint costs after one edit, beside git and nono."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

from measure import Row, Series, at_most, expect, run, say, timed
from sites import ROOT, Bench, Site, need, program, site
from workloads import Workloads, script

NONO = "nono-py==0.16.0"
FILES = 10_000
EDITED = "0/0/0.txt"
# Ten times the files may take this many times as long.
LINEAR = 12


def tree(bench: Bench) -> Path:
    home = bench.directory()
    code = f"import os; os.chdir({str(home)!r})\n{script('tree')}"
    run(sys.executable, "-c", code, str(FILES))
    return home / "project"


def edit(project: Path) -> None:
    (project / EDITED).write_text(os.urandom(1024).hex())


def with_git(bench: Bench, _: ExitStack) -> Callable[[], float]:
    project, trees = tree(bench), []
    env = bench.env | {"GIT_DIR": str(bench.directory()), "GIT_WORK_TREE": str(project)}
    git = [program("git"), "-C", str(project)]
    run(*git, "init", env=env)

    def snapshot() -> None:
        run(*git, "add", "-A", env=env)
        trees.append(run(*git, "write-tree", env=env))

    def sample() -> float:
        edit(project)
        took = timed(snapshot)
        expect(trees.count(trees[-1]) == 1, "a new tree", trees[-1])
        return took

    return sample


def with_nono(bench: Bench, cleanup: ExitStack) -> Callable[[], float]:
    need(f"need_venv nono {NONO}")
    project, pipe = tree(bench), subprocess.PIPE
    argv = [bench.cache / "nono/bin/python", "-P", ROOT / "benches/nono_server.py"]
    argv += [bench.directory(), project]
    rival = subprocess.Popen(
        list(map(str, argv)), env=bench.env, stdin=pipe, stdout=pipe, text=True
    )
    cleanup.enter_context(rival)

    def snapshot() -> tuple[float, int]:
        assert rival.stdin and rival.stdout
        print(file=rival.stdin, flush=True)
        took, changes = json.loads(rival.stdout.readline() or "[0, -1]")
        return float(took), int(changes)

    def sample() -> float:
        edit(project)
        took, changes = snapshot()
        expect(changes == 1, "one change", changes)
        return took

    snapshot()
    return sample


class Project:
    """A tree on a backend. A second errand, with no checkpoints, makes and edits it."""

    def __init__(self, place: Site, files: int, cleanup: ExitStack) -> None:
        sandbox = place.new_sandbox()
        self.editor = cleanup.enter_context(place.errand(sandbox))
        self.editor.shell(f"python3 -c {shlex.quote(script('tree'))} {files} && cd project")
        paths = json.dumps([self.editor.shell("pwd")])
        own = [f"checkpoints.paths={paths}", f"terminal.sandbox_dir={place.bench.directory()}"]
        self.agent = cleanup.enter_context(place.errand(sandbox, "checkpoints.enabled=true", *own))
        self.last, self.first = self.agent.call("checkpoint", action="create")

    def sample(self) -> float:
        text = os.urandom(1024).hex()
        self.editor.call("write_file", path=EDITED, content=text)
        taken, took = self.agent.call("checkpoint", action="create")
        diff, _ = self.agent.call("checkpoint", action="diff", id=self.last["id"], to=taken["id"])
        expect(f"+{text}" in diff["diff"], "the edit", diff)
        self.last = taken
        return took

    def restore(self) -> float:
        self.editor.call("write_file", path=EDITED, content="changed")
        restored, took = self.agent.call("checkpoint", action="restore", id=self.last["id"])
        expect(restored["changes"] == {"modified": [EDITED]}, "one file", restored)
        return took


def measure(bench: Bench, backend: str) -> Iterator[Row]:
    say(f"Checkpoints on {backend}")
    with site(bench, backend) as place, ExitStack() as cleanup:
        name, maker, factor = (
            ("git", with_git, 1) if backend == "local" else ("nono", with_nono, 0.5)
        )
        small, large = (Project(place, files, cleanup) for files in (FILES, 10 * FILES))
        samplers = {"errand": small.sample, name: maker(bench, cleanup), "large": large.sample}
        os.sync()
        ours, theirs, tenfold = all_series = [Series(n).fill(0, s) for n, s in samplers.items()]
        for _ in range(bench.rounds):
            for series in all_series:
                series.take(samplers[series.name])
        yield Row(
            "after one edit, 10,000 files", backend, ours, theirs, at_most(ours, factor, theirs)
        )
        tenth = Series("10,000", ours.samples)
        yield Row(
            "the same, 100,000 files", backend, tenfold, tenth, at_most(tenfold, LINEAR, tenth)
        )
        yield Row("the first, 10,000 files", backend, Series("errand", [small.first]))
        yield Row("a restore of one edit", backend, Series("errand").fill(10, small.restore))
        echo = Workloads(small.agent).echo
        yield Row("`echo`, with its two checkpoints", backend, Series("errand").fill(10, echo))


def section(bench: Bench) -> list[Row]:
    chosen = [backend for backend in ("local", "docker") if backend in bench.backends]
    return [row for backend in chosen for row in measure(bench, backend)]
