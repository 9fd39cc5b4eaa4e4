"""E2B's stock SDK on `errand serve --http`, beside errand's own Python package."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from measure import Row, Series, Verdict, below, figure, run, say
from sites import ROOT, Bench, need, prepare

MOST_EXTRA = 5


@contextmanager
def serving(bench: Bench, config: Path, *flags: str) -> Iterator[tuple[str, str]]:
    """Runs a server on loopback, and gives its URL and its key."""
    argv = [str(bench.binary), "--config", str(config), "serve", "--http", "127.0.0.1:0", *flags]
    env = bench.env | {"ERRAND_API_KEY": os.urandom(20).hex()}
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            greeting = server.stdout.readline() if server.stdout else ""
            yield greeting.split(" at ")[1].partition(",")[0], env["ERRAND_API_KEY"]
        finally:
            server.terminate()


def measure(bench: Bench) -> dict[str, list[float]]:
    config = bench.directory() / "config.yaml"
    terminal = {"backend": "confined", "confined_image": "errand-test:template"}
    config.write_text(json.dumps({"terminal": terminal | {"container_mode": "run"}}))
    with serving(bench, config) as (url, key):
        env = bench.env | {"E2B_API_KEY": key, "E2B_API_URL": url, "E2B_SANDBOX_URL": url}
        env |= {"ERRAND_BINARY": str(bench.binary), "PYTHONPATH": str(ROOT / "python")}
        client = bench.cache / "e2b/bin/python", "-B", ROOT / "benches/service_client.py"
        return dict(json.loads(run(*client, config, str(bench.rounds), env=env)))


def section(bench: Bench) -> list[Row]:
    if "docker" not in bench.backends:
        return []
    prepare("docker")
    need("scripts/setup/67-service.sh")
    say("The service, through E2B's SDK")
    samples = measure(bench)
    start, command, cell, copy = (
        Series("errand", samples[name]) for name in ("start", "command", "cell", "copy")
    )
    own = {
        name: Series("the package", samples[f"own {name}"]) for name in ("command", "cell", "copy")
    }
    extra = command.median - own["command"].median
    close = Verdict(f"≤ {MOST_EXTRA} ms more", f"{figure(extra)} ms more", extra <= MOST_EXTRA)
    backend, goal = "confined_image", below(start, 50, "ms")
    return [
        Row("from `Sandbox.create()` to a command's output", backend, start, None, goal),
        Row("a command, in `bash -l`", backend, command, own["command"], close),
        Row("a cell that prints", backend, cell, own["cell"]),
        Row("writing 50 MB, and reading it back", backend, copy, own["copy"]),
    ]
