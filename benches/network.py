"""What a sandbox's network carries by name and through the proxy, and what a connection costs."""

import json
import os
import shlex
import ssl
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from agents import Errand
from measure import Row, Series, Verdict, at_most, expect, figure, in_turn, run, say
from sites import Bench, Site, need, site
from workloads import Workloads, script

ADDRESS, NAME = "127.0.0.2", "bench.test"
MEGABYTES, DOWNLOADS = 500, 5
CONNECTIONS, MOST_ADDED_MS = 200, 2
BLOCK = os.urandom(1_000_000)
NO_PROXY = "env -u http_proxy -u https_proxy -u HTTP_PROXY -u HTTPS_PROXY"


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
    return f"{NAME}:{server.server_port}"


def certify(directory: Path) -> tuple[Path, ssl.SSLContext]:
    certificate, key = directory / "certificate.pem", directory / "key.pem"
    words = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={NAME}"
    words += f" -addext subjectAltName=DNS:{NAME} -addext basicConstraints=CA:FALSE"
    run(*words.split(), "-out", certificate, "-keyout", key)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    return certificate, tls


def with_the_name(directory: Path) -> list[str]:
    """The start of a command whose /etc/hosts leads the name to the servers."""
    hosts = directory / "hosts"
    hosts.write_text(f"127.0.0.1 localhost\n{ADDRESS} {NAME}\n")
    user = ["--map-root-user"] if os.geteuid() else []
    mount = 'mount --bind "$0" /etc/hosts && exec "$@"'
    return ["unshare", *user, "--mount", "sh", "-c", mount, str(hosts)]


def rows(place: Site, cleanup: ExitStack) -> Iterator[Row]:
    bench, backend = place.bench, place.settings["backend"]
    certificate, tls = certify(bench.directory())
    plain, tunnelled, secret = (serve(cleanup, it) for it in (None, tls, tls))
    settings = (
        f"egress.allow={json.dumps([plain, tunnelled])}",
        f"egress.secrets={json.dumps({'TOKEN': {'hosts': [secret]}})}",
        f"web.private_hosts={NAME}",
    )
    env = bench.env | {"TOKEN": os.urandom(20).hex(), "SSL_CERT_FILE": str(certificate)}
    outside = with_the_name(bench.directory())
    command = [*outside, *place.command(place.new_sandbox(), *settings)]
    agent = cleanup.enter_context(Errand(command, env, bench.directory()))
    agent.shell(f'echo {shlex.quote(certificate.read_text())} >>"$SSL_CERT_FILE"')
    size = MEGABYTES * bench.scale

    def fetch(origin: str, megabytes: int) -> str:
        return f"python3 -c {shlex.quote(script('download'))} {origin}/{megabytes}"

    def download(start: str, origin: str) -> float:
        received, took = agent.shell(f"{start} {fetch(origin, size)}").split()
        expect(int(received) == size * len(BLOCK), f"{size} MB", received)
        return float(took)

    for name, origin in (
        ("a download, HTTP", f"http://{plain}"),
        ("a download, HTTPS", f"https://{tunnelled}"),
        ("a download, HTTPS with a secret", f"https://{secret}"),
    ):
        ways = {"errand": NO_PROXY, "the proxy": ""}
        ours, proxy = in_turn(
            DOWNLOADS, {way: partial(download, it, origin) for way, it in ways.items()}
        )
        # Both ways share one pipe, so what differs by less than this is noise.
        verdict = at_most(ours, 1.1, proxy)
        speed = f"{figure(size * 1000 / ours.median)} MB/s, {verdict.reached}"
        yield Row(name, backend, ours, proxy, Verdict(verdict.goal, speed, verdict.holds))

    connect = ["python3", "-c", script("connections"), *plain.split(":"), str(CONNECTIONS)]
    ours, direct = Series("errand"), Series("direct")
    for _ in range(3):
        ours.samples += map(float, agent.shell(shlex.join(connect)).split())
        direct.samples += map(float, run(*outside, *connect, env=env).split())
    added = ours.median - direct.median
    verdict = Verdict(f"≤ {MOST_ADDED_MS} ms more", f"{added:.2f} ms more", added <= MOST_ADDED_MS)
    yield Row("a new connection", backend, ours, direct, verdict)

    echo = Workloads(agent).echo
    job, _ = agent.call("terminal", command=fetch(f"http://{plain}", 10**7), background=True)
    process = partial(agent.call, "process", session_id=job["session_id"])
    beside = Series("errand").fill(bench.rounds, echo)
    polled, _ = process(action="poll")
    expect(polled["status"] == "running", "a download that still runs", polled)
    process(action="kill")
    yield Row("`echo` during a download", backend, beside)


def section(bench: Bench) -> list[Row]:
    found: list[Row] = []
    with ExitStack() as cleanup:
        places = []
        if "local" in bench.backends:
            need("scripts/setup/00-packages.sh confined")
            places.append(Site(bench, {"backend": "confined"}))
        if "docker" in bench.backends:
            places.append(cleanup.enter_context(site(bench, "docker")))
        for place in places:
            say(f"The network on {place.settings['backend']}")
            with ExitStack() as servers:
                found += rows(place, servers)
    return found
