"""What the confined backend costs beside sandlock, and what the egress proxy carries."""

import json
import os
import shlex
import ssl
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from agents import Errand
from measure import Row, Series, Verdict, at_most, expect, figure, in_turn, run, say, since, timed
from sites import ROOT, Bench, Site, need, program, site
from workloads import Workloads, script

SANDLOCK = "sandlock==0.9.0"
ADDRESS = "127.0.0.2"
MEGABYTES, LEAST_SPEED = 500, 100
BLOCK = os.urandom(1_000_000)


class Megabytes(BaseHTTPRequestHandler):
    """Sends as many as the path says."""

    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(int(self.path[1:]) * len(BLOCK)))
        self.end_headers()
        with suppress(ConnectionError):
            for _ in range(int(self.path[1:])):
                self.wfile.write(BLOCK)

    def log_message(self, *_: object) -> None:
        pass


def serve(cleanup: ExitStack, tls: ssl.SSLContext | None) -> str:
    server = cleanup.enter_context(ThreadingHTTPServer((ADDRESS, 0), Megabytes))
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever).start()
    cleanup.callback(server.shutdown)
    return f"{ADDRESS}:{server.server_port}"


def certify(directory: Path) -> tuple[Path, ssl.SSLContext]:
    certificate, key = directory / "certificate.pem", directory / "key.pem"
    words = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={ADDRESS}"
    words += f" -addext subjectAltName=IP:{ADDRESS} -addext basicConstraints=CA:FALSE"
    run(*words.split(), "-out", certificate, "-keyout", key)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    return certificate, tls


def commands(place: Site) -> Iterator[Row]:
    bench = place.bench
    need(f"need_venv sandlock {SANDLOCK}")
    argv = [f"{bench.cache}/sandlock/bin/python", "-P", f"{ROOT}/benches/sandlock_server.py"]
    pipe = subprocess.PIPE
    rival = subprocess.Popen(
        argv, env=bench.env, cwd=bench.directory(), stdin=pipe, stdout=pipe, text=True
    )

    def under_sandlock() -> float:
        assert rival.stdin and rival.stdout
        print("echo hello", file=rival.stdin, flush=True)
        took, output = json.loads(rival.stdout.readline() or '[0, "its end"]')
        expect(output == "hello\n", "hello from sandlock", output)
        return float(took)

    with rival, place.errand("default") as agent:
        echo = Workloads(agent).echo
        ours, theirs = Series("errand").fill(0, echo), Series("sandlock").fill(0, under_sandlock)
        for _ in range(bench.rounds):
            ours.take(echo)
            theirs.take(under_sandlock)
    yield Row("`terminal`, `echo`", "confined", ours, theirs, at_most(ours, 0.5, theirs))

    def start() -> float:
        with ExitStack() as cleanup:
            return timed(lambda: cleanup.enter_context(place.errand("default")).shell("true"))

    yield Row("start to first result", "confined", Series("errand").fill(5, start))


def one_shot(place: Site) -> Row:
    """From no process to the output, and the end, of one that runs `echo` in a new sandbox."""
    project = place.bench.directory()
    plain = "--unshare-all --die-with-parent --ro-bind / / --dev /dev --proc /proc --tmpfs /tmp"
    bubblewrap = [program("bwrap"), *plain.split(), "--bind", str(project), str(project)]

    def sample(*argv: str) -> float:
        began = time.perf_counter()
        done = subprocess.run(
            argv, env=place.bench.env, cwd=project, capture_output=True, stdin=subprocess.DEVNULL
        )
        took = since(began)
        expect(done.stdout == b"hello\n", "hello", done)
        return took

    samples: dict[str, Callable[[], float]] = {
        "errand": partial(sample, *place.command("default"), "exec", "echo", "hello"),
        "bubblewrap": partial(sample, *bubblewrap, "echo", "hello"),
    }
    ours, theirs = in_turn(place.bench.rounds, samples)
    return Row("`errand exec`, from no process", "confined", ours, theirs, at_most(ours, 4, theirs))


def downloads(place: Site, cleanup: ExitStack) -> Iterator[Row]:
    bench, backend = place.bench, place.settings["backend"]
    certificate, tls = certify(bench.directory())
    plain, tunnelled, secret = (serve(cleanup, it) for it in (None, tls, tls))
    settings = (
        f"egress.allow={json.dumps([plain, tunnelled])}",
        f"egress.secrets={json.dumps({'TOKEN': {'hosts': [secret]}})}",
    )
    env = bench.env | {"TOKEN": os.urandom(20).hex(), "SSL_CERT_FILE": str(certificate)}
    command = place.command(place.new_sandbox(), *settings)
    agent = cleanup.enter_context(Errand(command, env, bench.directory()))
    agent.shell(f'echo {shlex.quote(certificate.read_text())} >>"$SSL_CERT_FILE"')
    size = MEGABYTES * bench.scale

    def fetch(origin: str, megabytes: int) -> str:
        return f"python3 -c {shlex.quote(script('download'))} {origin}/{megabytes}"

    def download(origin: str) -> float:
        received, took = agent.shell(fetch(origin, size)).split()
        expect(int(received) == size * len(BLOCK), f"{size} MB", received)
        return float(took)

    for name, origin in (
        ("a download, HTTP", f"http://{plain}"),
        ("a download, HTTPS", f"https://{tunnelled}"),
        ("a download, HTTPS with a secret", f"https://{secret}"),
    ):
        ours = Series("errand", [download(origin) for _ in range(3)])
        speed = size * 1000 / ours.median
        verdict = Verdict(f"≥ {LEAST_SPEED} MB/s", f"{figure(speed)} MB/s", speed >= LEAST_SPEED)
        yield Row(name, backend, ours, None, verdict)

    echo = Workloads(agent).echo
    job, _ = agent.call("terminal", command=fetch(f"http://{plain}", 10**7), background=True)
    process = partial(agent.call, "process", session_id=job["session_id"])
    beside = Series("errand").fill(bench.rounds, echo)
    polled, _ = process(action="poll")
    expect(polled["status"] == "running", "a download that still runs", polled)
    process(action="kill")
    yield Row("`echo` during a download", backend, beside)


def section(bench: Bench) -> list[Row]:
    rows: list[Row] = []
    with ExitStack() as cleanup:
        places = []
        if "local" in bench.backends:
            need("scripts/setup/00-packages.sh confined")
            places.append(Site(bench, {"backend": "confined"}))
            rows += [*commands(places[0]), one_shot(places[0])]
        if "docker" in bench.backends:
            places.append(cleanup.enter_context(site(bench, "docker")))
        for place in places:
            say(f"The proxy on {place.settings['backend']}")
            with ExitStack() as servers:
                rows += downloads(place, servers)
    return rows
