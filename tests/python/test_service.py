"""`errand serve --http` on a network: who gets in, what is refused, and what a restart keeps."""

import asyncio
import contextlib
import gzip
import http.client
import json
import os
import select
import socket
import socketserver
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx
import pytest
from e2b import RateLimitException, SandboxException
from e2b_code_interpreter import Sandbox
from serving import BINARY, KEY, Server
from support import eventually

ROOT = Path(__file__).parents[2]
OWNER = {"x-api-key": KEY}
# It answers with the request's head, and then echoes what comes, as after a WebSocket's handshake.
ECHO = """
import socket
server = socket.create_server(("127.0.0.1", 8000))
while client := server.accept()[0]:
    head = client.recv(9999)
    if b"upgrade" in head.lower():
        client.send(b"HTTP/1.1 101 OK\\r\\nconnection: upgrade\\r\\nupgrade: echo\\r\\n\\r\\n")
        head = client.recv(99)
    else:
        client.send(b"HTTP/1.0 200 OK\\r\\n\\r\\n")
    client.send(head)
    client.close()
"""


def inside(box, port=49983, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return {"e2b-sandbox-id": box.sandbox_id, "e2b-sandbox-port": str(port), **headers}


def dial(server):
    host, port = server.address.split(":")
    return socket.create_connection((host, int(port)), timeout=60)


def echoing(server, **options):
    box = Sandbox.create(**options)
    box.files.write("echo.py", ECHO)
    box.commands.run("python3 echo.py", background=True)
    eventually(lambda: httpx.get(server.url, headers=inside(box, 8000) | OWNER).status_code == 200)
    return box


def test_a_short_flow(tmp_path):
    with Server(tmp_path) as server:
        box = echoing(server)
        assert box.run_code("x = open('echo.py').read(); x[1:7]").text == "'import'"
        assert box.pause() and box.connect().commands.run("echo up").stdout == "up\n"
        assert "echo.py" in [it.name for it in box.files.list(".")] and box.kill()
        eventually(lambda: server.leavings() == [])


def test_nothing_works_without_the_key_or_that_sandboxs_token(tmp_path):
    with Server(tmp_path) as server:
        box, other = echoing(server), Sandbox.create()

        def status(path, headers, method="GET"):
            return httpx.request(method, server.url + path, headers=headers).status_code

        access, traffic = box._envd_access_token, box.traffic_access_token
        for path in ("/health", "/metrics", "/v2/sandboxes", "/snapshots", "/mcp/a", "/files"):
            for wrong in ("", KEY[:-1], KEY + "0", access, traffic):
                tries = {"x-api-key": wrong, "x-access-token": wrong}
                assert status(path, tries | {"authorization": f"Bearer {wrong}".strip()}) == 401
        assert (
            status("/health", OWNER) == status("/health", {"authorization": f"Bearer {KEY}"}) == 200
        )
        for port, path in ((49983, "/health"), (49999, "/contexts"), (8000, "/")):
            assert status(path, inside(box, port, x_access_token=access)) < 300
            assert status(path, inside(box, port)) == 401
            tokens = {"x_access_token": access, "e2b_traffic_access_token": traffic}
            assert status(path, inside(other, port, **tokens)) == 401
        for port, path in ((49983, "/process.Process/List"), (49999, "/execute")):
            assert status(path, inside(box, port, e2b_traffic_access_token=traffic), "POST") == 401
        assert status("/health", OWNER | {"host": "rebound.test"}) == 403
        assert status("/health", OWNER | {"origin": "http://page.test"}) == 403

        given = inside(box, 8000, x_access_token=access, authorization=f"Bearer {KEY}") | OWNER
        seen = httpx.get(server.url, headers=given).text
        seen += box.commands.run("sudo sh -c 'cat /proc/[0-9]*/environ'; env").stdout
        assert "GET /" in seen and KEY not in seen and access not in seen
        assert box.commands.run("ls /sys/class/net").stdout == "lo\n"
        with pytest.raises(SandboxException, match="egress.allow"):
            box.update_network({"allow_out": ["127.0.0.1"]})
        with pytest.raises(SandboxException, match="--public-ports"):
            Sandbox.create(network={"allow_public_traffic": True})
        metrics = httpx.get(f"{server.url}/metrics", headers=OWNER).text
        assert 'errand_sandboxes{state="running"} 2\n' in metrics and '{status="401"}' in metrics


def test_public_ports_carry_upgrades_and_a_key_is_made(tmp_path):
    with Server(tmp_path, "--public-ports", key="") as server:
        assert len(server.key) > 40
        own = {"x-api-key": server.key}
        box = Sandbox.create(network={"mask_request_host": "localhost:${PORT}"})
        closed = Sandbox.create(network={"allow_public_traffic": False})
        box.files.write("echo.py", ECHO)
        box.commands.run("python3 echo.py", background=True)
        host = {"host": box.get_host(8000)}
        eventually(lambda: "localhost:8000" in httpx.get(server.url, headers=host).text)
        with dial(server) as client:
            head = f"GET / HTTP/1.1\r\nhost: {host['host']}\r\nconnection: upgrade\r\nupgrade: echo"
            client.send(f"{head}\r\n\r\n".encode())
            assert client.recv(999).startswith(b"HTTP/1.1 101")
            client.send(b"ping")
            assert client.recv(99) == b"ping"
        for headers in (inside(closed, 8000), inside(box)):
            assert httpx.get(f"{server.url}/health", headers=headers).status_code == 401
        assert httpx.get(f"{server.url}/health", headers=own).status_code == 200


def test_what_would_expose_the_host_is_not_served(tmp_path):
    def refusal(config, key=KEY):
        (tmp_path / "c.yaml").write_text(json.dumps(config))
        argv = [BINARY, "--config", "c.yaml", "serve", "--http", "127.0.0.1:0"]
        env = os.environ | {"ERRAND_API_KEY": key}
        done = subprocess.run(
            argv, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=60
        )
        assert done.returncode == 2, done
        return done.stderr

    docker = {"backend": "docker"}
    for terminal in (
        {},
        {"backend": "confined"},
        docker | {"docker_mount_cwd_to_workspace": True},
        docker | {"workspace": "copy"},
    ):
        assert "--share-host" in refusal({"terminal": terminal})
    assert "`own`" in refusal({"terminal": docker, "targets": {"own": {"backend": "local"}}})
    assert "the key" in refusal({"terminal": docker | {"env_passthrough": ["ERRAND_API_KEY"]}})
    assert "16 or more" in refusal({"terminal": docker}, "short")
    with Server(tmp_path) as server:
        assert "another server" in refusal({"terminal": server.terminal})


def test_malformed_and_oversized_requests_are_refused(tmp_path):
    limits = ("--max-upload", "1", "--max-sandboxes", "1", "--max-connections", "20")
    with Server(tmp_path, *limits) as server, httpx.Client(base_url=server.url) as client:
        box = Sandbox.create()
        with pytest.raises(RateLimitException, match="--max-sandboxes"):
            Sandbox.create(retries=0)
        daemon, cells, own = inside(box) | OWNER, inside(box, 49999) | OWNER, box.sandbox_id
        routes = [
            ("/v2/sandboxes", OWNER),
            (f"/sandboxes/{own}/timeout", OWNER),
            ("/execute", cells),
        ]
        routes += [("/filesystem.Filesystem/Stat", daemon), ("/process.Process/SendInput", daemon)]
        typed = b'{"timeout": -1, "path": 1, "code": 2, "process": 3}'
        for path, headers in routes:
            for body in (b"{", b"\xff", b"[" * 100_000, typed, b'{"timeout": 1e99} x'):
                reply = client.post(path, headers=headers, content=body)
                assert reply.status_code == 400 and reply.json()["message"], (path, body[:20])
        for body in (b"", b"\0", b"\0\xff\xff\xff\xff", b"\0\0\0\0\1{", b"\0\0\0\0\2{}"):
            reply = client.post("/process.Process/Start", headers=daemon, content=body)
            assert json.loads(reply.content[5:])["error"]["code"] == "invalid_argument"

        # The refusal comes before any of the body does.
        for path, headers in [*routes, ("/files?path=a", daemon), ("/mcp/a", OWNER)]:
            with dial(server) as raw:
                lines = [f"{name}: {value}" for name, value in headers.items()]
                lines = [f"POST {path} HTTP/1.1", "host: localhost", *lines]
                raw.send("\r\n".join([*lines, "content-length: 9999999999", "", ""]).encode())
                assert raw.recv(99).startswith(b"HTTP/1.1 413")
        box.files.write("a", "old")
        packed = daemon | {"content-encoding": "gzip"}
        for body, status in (
            (gzip.compress(bytes(50 << 20)), 413),
            (gzip.compress(b"a")[:-4], 400),
        ):
            assert client.post("/files?path=a", headers=packed, content=body).status_code == status
        with dial(server) as raw:
            lines = "".join(f"{name}: {value}\r\n" for name, value in daemon.items())
            raw.send(f"POST /files?path=a HTTP/1.1\r\nhost: localhost\r\n{lines}".encode())
            raw.send(b"content-length: 9\r\n\r\ncut")
        assert box.files.read("a") == "old"

        silent = [dial(server) for _ in range(25)]
        assert silent[-1].recv(99).startswith(b"HTTP/1.1 503")
        assert silent[0].recv(99) == b"", "a connection with no credentials is closed"
        eventually(lambda: httpx.get(f"{server.url}/health", headers=OWNER).status_code == 200)


def test_a_refusal_leaves_the_connection_usable_or_says_that_it_closes(tmp_path):
    def late_body():
        time.sleep(0.1)
        yield b"{}"

    with Server(tmp_path) as server:
        client = http.client.HTTPConnection(server.address)
        client.request("GET", "/health", headers=OWNER)
        assert client.getresponse().read() == b"ok\n"
        gone = OWNER | {"e2b-sandbox-id": "none"}
        for headers in (gone, gone | {"content-length": "2"}) * 2:
            client.request("POST", "/process.Process/Start", late_body(), headers)
            assert b"was not found" in client.getresponse().read()
        client.request("POST", "/files", headers=gone | {"content-length": "99999999"})
        assert client.getresponse().getheader("connection") == "close"


def test_a_restarted_server_finds_its_sandboxes_and_their_deadlines(tmp_path):
    with Server(tmp_path) as server:
        throwaway = server.terminal | {"container_persistent": False}
        server.kill()
        server.config.write_text(
            json.dumps({"terminal": server.terminal, "targets": {"t": throwaway}})
        )
        server.start()
        kept, paused, brief = (Sandbox.create(metadata={"a": "b"}, envs={"C": "d"}) for _ in "123")
        Sandbox.create("t")
        kept.files.write("a", "kept")
        paused.pause()
        before = [it.get_info() for it in (kept, paused)]
        brief.set_timeout(1)
        server.kill()
        server.start()
        eventually(lambda: len(server.leavings()) == 2 and len(Sandbox.list().next_items()) == 2)
        assert [it.get_info() for it in (kept, paused)] == before
        assert kept.commands.run("echo $(cat a) $C").stdout == "kept d\n"
        assert not paused.is_running() and paused.connect().is_running()

        server.kill()
        server.flags = ("--max-lifetime", "1")
        server.start()
        eventually(lambda: server.leavings() == [])


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_mcp_has_a_sandbox_for_each_name(tmp_path, mode):
    import httpx2
    from mcp import Client
    from mcp.client.streamable_http import streamable_http_client

    async def run(name, command, progress=None):
        async with httpx2.AsyncClient(
            headers={"authorization": f"Bearer {KEY}"}, timeout=60
        ) as http:
            transport = streamable_http_client(f"{server.url}/mcp/{name}", http_client=http)
            async with Client(transport, mode=mode) as client:
                assert "execute_code" in [it.name for it in (await client.list_tools()).tools]
                result = await client.call_tool("terminal", {"command": command}, None, progress)
                return result.structured_content["output"]

    async def note(_, __, message):
        heard.append(message)

    with Server(tmp_path) as server:
        heard = []
        assert asyncio.run(run("ann", "cd /tmp; touch a; X=1; echo hi; sleep 1", note)) == "hi"
        assert asyncio.run(run("ann", "echo $X $PWD a*")) == "1 /tmp a" and heard == ["hi\n"]
        assert asyncio.run(run("bob", "echo $X /tmp/a*")) == "/tmp/a*"
        assert httpx.get(f"{server.url}/mcp/typo", headers=OWNER).status_code == 404
        assert {it.metadata["mcp"] for it in Sandbox.list().next_items()} == {"ann", "bob"}


def test_smolagents_runs_its_code_here_unchanged(tmp_path):
    from smolagents import ChatMessage, CodeAgent, Model

    class Scripted(Model):
        steps = iter(["x = 6\nprint('seen')", "import os\nfinal_answer([x * 7, os.getcwd()])"])

        def generate(self, messages, **_):
            return ChatMessage("assistant", f"<code>\n{next(self.steps)}\n</code>")

    with (
        Server(tmp_path),
        CodeAgent([], Scripted(), executor_type="e2b", verbosity_level=0) as agent,
    ):
        assert agent.run("Multiply.") == [42, "/home/user"]
        assert "seen" in agent.memory.steps[1].observations


@contextlib.contextmanager
def tunnel_to(port):
    """A proxy that stands in for DNS: it leads every name to one port of the loopback."""

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(9999)
            self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            with socket.create_connection(("127.0.0.1", port)) as far, contextlib.suppress(OSError):
                other = {far: self.request, self.request: far}
                while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                    other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_address[1]}"
        proxy.shutdown()


def test_the_manuals_reverse_proxy_adds_tls(tmp_path):
    domain, page = "sandbox.test", (ROOT / "docs/service.md").read_text()
    program = f"""
from e2b_code_interpreter import Sandbox
with Sandbox.create() as box:
    assert box.envd_api_url == f"https://49983-{{box.sandbox_id}}.{domain}"
    box.files.write("a", "1" * 3_000_000)
    cat = box.commands.run("head -c 2 a; cat", background=True, stdin=True)
    box.commands.stream_input(cat.pid, ["x", "y"])
    cat.close_stdin()
    waiting = "import os, time\\nprint(1)\\nwhile os.path.exists('a'): time.sleep(0.01)\\n42"
    print(cat.wait().stdout, box.run_code(waiting, on_stdout=lambda _: box.files.remove("a")).text)
"""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    request = "req -x509 -newkey rsa:2048 -nodes -days 1 -subj".split()
    names = ["-addext", f"subjectAltName=DNS:*.{domain}", "-addext", "basicConstraints=CA:FALSE"]
    authority = [*request, "/CN=ca", "-keyout", "ca.key", "-out", "ca.pem"]
    leaf = [*request, "/CN=a", "-keyout", "key.pem", "-out", "cert.pem", *names]
    for words in (authority, [*leaf, "-CA", "ca.pem", "-CAkey", "ca.key"]):
        subprocess.run(["openssl", *words], cwd=tmp_path, check=True, capture_output=True)
    with Server(tmp_path, "--domain", domain) as server, tunnel_to(port) as proxy:
        site = page.partition("```caddyfile\n")[2].partition("```")[0]
        site = site.replace("sandbox.example.com", domain).replace("127.0.0.1:8700", server.address)
        own = f"admin off\nhttps_port {port}\ndefault_bind 127.0.0.1\nauto_https disable_redirects"
        (tmp_path / "Caddyfile").write_text(f"{{\n{own}\n}}\n{site}")
        env = {"HOME": str(tmp_path), "E2B_DOMAIN": domain, "E2B_API_KEY": KEY}
        env |= {"SSL_CERT_FILE": str(tmp_path / "ca.pem"), "https_proxy": proxy}
        caddy = Path(os.environ["ERRAND_TEST_CACHE"]) / "caddy/bin/caddy"
        with subprocess.Popen([caddy, "run"], cwd=tmp_path, env={"HOME": str(tmp_path)}) as running:
            try:
                eventually(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
                said = subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
            finally:
                running.terminate()
        assert said == "11xy 42\n"
