"""What checkpoints cost: beside the same command with none, `cp -r`, git and nono."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from agents import Errand
from measure import Row, Series, at_most, expect, in_turn, run, say, timed
from sites import ROOT, Bench, Site, need, program, site
from workloads import script

NONO = "nono-py==0.16.0"
FILES = 20_000
EDITED = "0/0/0.txt"
# With checkpoints, a command or a first copy may take this many times as long.
GOAL = 1.5
FIRSTS = 3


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


def echo(agent: Errand) -> float:
    word = os.urandom(4).hex()
    result, took = agent.call("terminal", command=f"echo {word}")
    expect(result["output"] == word and "notice" not in result, word, result)
    return took


class Project:
    """A tree on a backend. A second errand, with no checkpoints, makes and edits it."""

    def __init__(self, place: Site, files: int, cleanup: ExitStack) -> None:
        self.place, self.sandbox = place, place.new_sandbox()
        self.shared = []
        if place.settings["backend"] != "docker":
            self.shared = [f"terminal.cwd={place.bench.directory()}"]
        self.editor = cleanup.enter_context(place.errand(self.sandbox, *self.shared))
        self.editor.shell(f"python3 -c {shlex.quote(script('tree'))} {files}")
        self.path = self.editor.shell("pwd") + "/project"
        self.agent = cleanup.enter_context(self.watcher())
        self.last, _ = self.agent.call("checkpoint", action="create")

    def watcher(self) -> Errand:
        """An errand with checkpoints, and with a store of its own."""
        own = ["checkpoints.enabled=true", f"checkpoints.paths={json.dumps([self.path])}"]
        own.append(f"terminal.sandbox_dir={self.place.bench.directory()}")
        return self.place.errand(self.sandbox, *self.shared, *own)

    def first(self) -> float:
        with self.watcher() as agent:
            agent.call("read_file", path=f"project/{EDITED}")
            os.sync()
            taken, took = agent.call("checkpoint", action="create")
        expect("id" in taken and "left_out" not in taken, "a whole checkpoint", taken)
        return took

    def copy(self) -> float:
        os.sync()
        result, took = self.editor.call("terminal", command=f"cp -r project {os.urandom(4).hex()}")
        expect(result["exit_code"] == 0, "a copy", result)
        return took

    def edit(self) -> float:
        result, took = self.agent.call("terminal", command=f"echo more >>project/{EDITED}")
        expect(result["changes"]["modified"] == [EDITED], "the edit", result)
        return took

    def edit_unwatched(self) -> float:
        result, took = self.editor.call("terminal", command="echo more >>beside.txt")
        expect(result["exit_code"] == 0, "the edit", result)
        return took

    def create(self) -> float:
        text = os.urandom(1024).hex()
        self.editor.call("write_file", path=f"project/{EDITED}", content=text)
        taken, took = self.agent.call("checkpoint", action="create")
        diff, _ = self.agent.call("checkpoint", action="diff", id=self.last["id"], to=taken["id"])
        expect(f"+{text}" in diff["diff"], "the edit", diff)
        self.last = taken
        return took

    def undo(self) -> float:
        self.edit()
        undone, took = self.agent.call("checkpoint", action="undo")
        expect(undone["complete"] and undone["changes"]["modified"] == [EDITED], "one file", undone)
        return took


def measure(place: Site, files: int) -> Iterator[Row]:
    bench, backend = place.bench, place.settings["backend"]
    say(f"Checkpoints of {files:,} files on {backend}")

    def row(name: str, goal: float, ours: Series, other: Series) -> Row:
        return Row(f"{name}, {files:,} files", backend, ours, other, at_most(ours, goal, other))

    with ExitStack() as cleanup:
        project = Project(place, files, cleanup)
        os.sync()
        idle = {"errand": partial(echo, project.agent), "off": partial(echo, project.editor)}
        yield row("`echo`", GOAL, *in_turn(bench.rounds, idle))
        edit = {"errand": project.edit, "off": project.edit_unwatched}
        yield row("a command that edits", GOAL, *in_turn(bench.rounds, edit))
        if files == FILES and backend != "confined":
            name, maker = ("git", with_git) if backend == "local" else ("nono", with_nono)
            rivals = {"errand": project.create, name: maker(bench, cleanup)}
            yield row("`create` after an edit", 0.5, *in_turn(bench.rounds, rivals))
        yield Row(f"`undo`, {files:,} files", backend, Series("errand").fill(10, project.undo))
        ours, theirs = Series("errand"), Series("`cp -r`")
        for _ in range(FIRSTS):
            ours.take(project.first)
            theirs.take(project.copy)
        yield row("the first", GOAL, ours, theirs)


def section(bench: Bench) -> list[Row]:
    with ExitStack() as cleanup:
        places = []
        if "local" in bench.backends:
            need("scripts/setup/00-packages.sh confined")
            places += [Site(bench, {"backend": name}) for name in ("local", "confined")]
        if "docker" in bench.backends:
            places.append(cleanup.enter_context(site(bench, "docker")))
        return [row for it in places for files in (FILES, 10 * FILES) for row in measure(it, files)]
