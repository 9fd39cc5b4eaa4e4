"""What `errand wrap` costs: a copy beside a git work tree, and a build inside and outside."""

import os
import random
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from measure import Row, at_most, expect, in_turn, run, since
from sites import ROOT, Bench, need, program

FILES, CACHED_FILES, CACHED_BYTES = 10_000, 50_000, 1 << 30


def sample(project: Path, env: dict[str, str], *argv: str | Path) -> float:
    """It starts once the disk is at rest, so that no sample pays for the one before."""
    while list(Path(env["XDG_STATE_HOME"]).glob("errand/workspaces/*.gone.*")):
        time.sleep(0.01)
    os.sync()
    began = time.perf_counter()
    done = subprocess.run(argv, env=env, cwd=project, capture_output=True, stdin=subprocess.DEVNULL)
    took = since(began)
    expect(done.returncode == 0, f"{argv} to succeed", done)
    return took


def commit(project: Path, env: dict[str, str]) -> None:
    git = [program("git"), "-C", str(project), "-c", "user.name=A", "-c", "user.email=a@b.test"]
    for words in ("init", "add .", "-c gc.auto=0 commit -m First", "gc"):
        run(*git, *words.split(), env=env)


def copies(bench: Bench) -> Iterator[Row]:
    project, state, chance = bench.directory(), bench.directory(), random.Random(0)
    env = {**bench.env, "XDG_STATE_HOME": str(state)}
    lines = [it for file in sorted(ROOT.glob("src/**/*.rs")) for it in file.open("rb")]
    for index in range(FILES):
        file = project / f"src/{index // 500}/{index // 10}/{index}.rs"
        file.parent.mkdir(parents=True, exist_ok=True)
        start = chance.randrange(len(lines))
        file.write_bytes(b"".join([b"// %d\n" % index, *lines[start : start + index % 200]]))
    for index in range(CACHED_FILES):
        file = project / f"node_modules/{index // 50}/{index // 10}/{index}.js"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(chance.randbytes(CACHED_BYTES // CACHED_FILES))
    (project / ".gitignore").write_text("node_modules\n")
    commit(project, env)

    def work_tree() -> float:
        tree = bench.directory()
        took = sample(project, env, "git", "worktree", "add", "--detach", tree)
        # errand removes its copy too, and ext4 is slow to make files where it has freed some.
        sample(project, env, "git", "worktree", "remove", tree)
        return took

    def wrap(is_first: bool) -> float:
        own = {**env, "XDG_STATE_HOME": str(bench.directory())} if is_first else env
        took = sample(project, own, bench.binary, "wrap", "--", "true")
        sample(project, own, "true")
        return took

    for name, is_first in [("`wrap -- true`", False), ("the same, the first time", True)]:
        both: dict[str, Callable[[], float]] = {
            "errand": partial(wrap, is_first),
            "`git worktree add`": work_tree,
        }
        ours, theirs = in_turn(min(bench.rounds, 9), both)
        yield Row(name, "confined", ours, theirs, at_most(ours, 1, theirs))


def builds(bench: Bench) -> Row:
    """errand's own guest, with one line changed in a crate that it depends on."""
    project = bench.directory() / "errand"
    shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns("target", ".*"))
    (project / ".gitignore").write_text("target\n")
    env = {**bench.env, "XDG_STATE_HOME": str(bench.directory())}
    for name, usual in [("CARGO_HOME", ".cargo"), ("RUSTUP_HOME", ".rustup")]:
        env[name] = os.environ.get(name, str(Path.home() / usual))
    env["PATH"] = f"{env['CARGO_HOME']}/bin:{env['PATH']}"
    commit(project, env)
    script = (
        "echo // >>drivers/contract/src/lib.rs; TIMEFORMAT=%R; "
        "time cargo build --quiet --offline -p errand-guest 2>&1"
    )

    def build(*prefix: str) -> float:
        os.sync()
        seconds = run(*prefix, "bash", "-ec", f"cd {project}; {{ {script}; }} 2>&1", env=env)
        return float(seconds) * 1000

    def inside() -> float:
        errand = [str(bench.binary), f"--set=terminal.cwd={project}"]
        took = build(*errand, "wrap", "--")
        run(*errand, "workspace", "discard", "bash", env=env)
        return took

    build()
    both: dict[str, Callable[[], float]] = {"errand": inside, "outside": build}
    ours, theirs = in_turn(min(bench.rounds, 9), both)
    return Row("a warm build in a new copy", "confined", ours, theirs, at_most(ours, 1.1, theirs))


def section(bench: Bench) -> list[Row]:
    if "local" not in bench.backends:
        return []
    need("scripts/setup/00-packages.sh confined")
    return [*copies(bench), builds(bench)]
