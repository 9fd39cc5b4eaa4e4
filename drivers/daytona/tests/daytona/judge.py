"""Drives the stand-in with Daytona's SDK, over the routes that the driver uses.

The SDK refuses a reply that breaks the API's contract. It needs DAYTONA_V2_API_URL on loopback.
"""

import base64
import os

import httpx
from daytona import Daytona
from daytona.v2 import ConflictError, Resources, SandboxNotRunningError, TerminalSize

URL = os.environ["DAYTONA_V2_API_URL"]
KEY = os.environ["DAYTONA_API_KEY"]
assert URL.startswith("http://127.0.0.1:")


def follow(handle, cursor=None):
    """Yields each frame's channel, bytes and cursor."""
    for event in handle.stream_logs(cursor=cursor, encoding="base64"):
        if event.type not in ("state", "eof"):
            yield event.frame.channel, base64.b64decode(event.frame.data), event.cursor


def output(handle, channel="stdout", cursor=None):
    return b"".join(data for name, data, _ in follow(handle, cursor) if name == channel)


def raises(kind, call):
    try:
        call()
    except kind:
        return True
    return False


def post(path, token, body):
    headers = {"Authorization": f"Bearer {token}", "Idempotency-Key": "raw"}
    return httpx.post(URL + path, json=body, headers=headers, trust_env=False)


def check_processes(sandbox):
    cat = sandbox.process.start("cat; echo oops >&2; exit 3", stdin="open")
    cat.write_stdin(b"\0\xff")
    _, first, cursor = next(follow(cat))
    assert first == b"\0\xff"
    cat.write_stdin(bytes(range(256)))
    cat.close_stdin()
    assert output(cat, cursor=cursor) == bytes(range(256))
    assert output(cat, "stderr") == b"oops\n"
    assert cat.wait().exit_code == 3
    cat.delete()

    size = TerminalSize(cols=80, rows=24)
    terminal = sandbox.pty.start("read x; stty size; exec sleep 600", terminal=size)
    terminal.resize(100, 40)
    terminal.write_stdin("\n")
    seen = b""
    for _, data, _ in follow(terminal):
        seen += data
        if b"40 100" in seen:
            terminal.kill(signal="HUP")
            break
    assert terminal.wait().signal == "HUP"

    tagged = sandbox.process.start("exec sleep 600", tag="doomed")
    sandbox.process.kill_all(tag="doomed")
    assert tagged.wait().signal == "KILL"


def check_strictness(sandbox, image):
    for wrong in (
        {"cpus": 1},
        {"memory_max_mib": "1"},
        {"lifecycle_policy": {"timeoutSeconds": 1}},
        {"lifecycle_policy": {"on_timeout": "halt"}},
    ):
        assert post("/sandboxes", KEY, {"image": image, **wrong}).status_code == 400, wrong
    token = post(f"/sandboxes/{sandbox.id}/access-token", KEY, {}).json()["access_token"]
    processes = f"/toolbox/{sandbox.id}/processes"
    assert post(processes, token, {"argv": ["true"]}).status_code == 201
    assert post(processes, token, {"argv": ["true"], "keep_logs": "none"}).status_code == 400
    assert post(processes, KEY, {"argv": ["true"]}).status_code == 401
    assert post("/sandboxes", token, {"image": image}).status_code == 401


with Daytona() as root:
    api = root.v2
    image = api.images.pull("debian:bookworm").id
    options = {
        "name": "judged",
        "persistent": True,
        "lifecycle_policy": {"timeout_seconds": 600, "on_timeout": "stop"},
        "resources": Resources(cpu_max=1.5, memory_max_mib=2048),
    }
    sandbox = api.create(image, wait_seconds=60, **options)
    assert sandbox.state == "started"
    assert api.create(image, wait_seconds=60, **options).id == sandbox.id
    assert raises(ConflictError, lambda: api.create(image, name="judged"))
    assert [found.id for found in api.find_by_name("judged")] == [sandbox.id]
    assert sandbox.update_lifecycle_policy(timeout_seconds=900).timeout_seconds == 900

    check_processes(sandbox)
    check_strictness(sandbox, image)

    assert sandbox.process.start("echo kept >/root/note").wait().exit_code == 0
    sandbox.stop()
    assert raises(SandboxNotRunningError, lambda: sandbox.process.start("true"))
    sandbox.start()
    assert output(api.get(sandbox.id).process.start("cat /root/note")) == b"kept\n"
    sandbox.delete()
