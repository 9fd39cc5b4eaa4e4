"""Each public method of E2B's SDKs, sync and async, works or gives a documented error."""

import asyncio
import inspect
import io
import re
import threading
import time
from datetime import UTC, datetime, timedelta
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import e2b
import e2b_code_interpreter
import httpx
import pytest
from e2b import CommandExitException, FileType, PtySize, SandboxException, SandboxQuery
from serving import Server
from support import eventually

MANUAL = (Path(__file__).parents[2] / "docs/service.md").read_text()
# The classes whose methods reach a server. Those of the async SDK may start with "Async".
PARTS = (
    "Sandbox Commands Pty Filesystem Git CommandHandle WatchHandle Template Volume Secret".split()
)
PARTS += ["SandboxPaginator", "SnapshotPaginator", "TemplatePaginator", "TemplateBuildPaginator"]
PARTS += ["SecretPaginator", "CommandInputHandle"]
LOOP = asyncio.new_event_loop()
threading.Thread(target=LOOP.run_forever, daemon=True).start()
classes, called = set(), set()


def watched(value):
    if isinstance(value, list):
        return list(map(watched, value))
    kind = value if inspect.isclass(value) else type(value)
    return Watched(value, kind) if kind.__name__.removeprefix("Async") in PARTS else value


class Watched:
    """Notes which methods are called, and awaits those of the async SDK."""

    def __init__(self, inner, kind):
        self.inner, self.kind = inner, kind
        classes.add(kind)

    def __getattr__(self, name):
        value = getattr(self.inner, name)
        if not callable(value):
            return watched(value)

        async def on_the_loop(args, options):
            result = value(*args, **options)
            return await result if inspect.iscoroutine(result) else result

        def call(*args, **options):
            called.add((self.kind, name))
            if "async" not in self.kind.__module__:
                return watched(value(*args, **options))
            return watched(
                asyncio.run_coroutine_threadsafe(on_the_loop(args, options), LOOP).result()
            )

        return call


@pytest.fixture(scope="module")
def host_port():
    """A server on this machine, which the config lets sandboxes reach."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server.server_port
    server.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory, host_port):
    egress = {"allow": [f"localhost:{host_port}"]}
    with Server(tmp_path_factory.mktemp("server"), egress=egress) as running:
        yield running
    assert running.leavings() == []


@pytest.fixture(scope="module", params=["", "Async"], ids=["sync", "async"])
def prefix(request):
    return request.param


@pytest.fixture(scope="module")
def sdk(server, prefix):
    return watched(getattr(e2b_code_interpreter, f"{prefix}Sandbox"))


@pytest.fixture(scope="module")
def box(sdk):
    sandbox = sdk.create(envs={"WHOLE": "1", "MY_TOKEN": "kept"}, timeout=900)
    yield sandbox
    assert sandbox.kill()


def sh(sandbox, command, **options):
    return sandbox.commands.run(command, **options).stdout.strip()


def stream(part, pid, data, is_async):
    if not is_async:
        return part.stream_input(pid, [data])
    handle = part.stream_input(pid)
    handle.send(data)
    handle.close()


def refused(call, *args, **options):
    with pytest.raises(Exception, match="errand does not support") as caught:
        call(*args, **options)
    what = re.search(r"errand does not support ([^:]+)", str(caught.value))[1]
    assert re.sub(r"^(the (range|language|network option)) .*", r"\1", what) in MANUAL


def test_a_sandbox_is_made_found_and_killed(sdk):
    odd = {"a b&c": "100% + é=ü"}
    before = datetime.now(UTC)
    first = sdk.create(metadata=odd | {"n": "1"}, timeout=600, memory_mb=256, cpu_count=1)
    after = datetime.now(UTC)
    second = sdk.create("base", metadata=odd | {"n": "2"}, idempotency_key="k")
    assert sdk.create("base", idempotency_key="k").sandbox_id == second.sandbox_id
    pages = sdk.list(SandboxQuery(metadata=odd), limit=1, order="asc")
    assert [it.metadata["n"] for _ in "12" for it in pages.next_items()] == ["1", "2"]
    assert not pages.has_next
    info = first.get_info()
    later = SandboxQuery(metadata=odd, started_after=info.started_at + timedelta(microseconds=1))
    assert [it.sandbox_id for it in sdk.list(later).next_items()] == [second.sandbox_id]
    assert (info.memory_mb, info.cpu_count, info.state) == (256, 1, "running")
    assert before <= info.end_at - timedelta(seconds=600) <= after
    with pytest.raises(CommandExitException):
        sh(first, "python3 -c 'b\"x\" * (400 << 20)'")
    assert "lack of memory" in first.run_code('b"x" * (400 << 20)').error.value
    [sample] = first.get_metrics()
    assert 0 < sample.mem_used < sample.mem_total == 256 << 20 and sample.disk_total > 0

    first.files.write("a", "shared")
    assert sdk.connect(first.sandbox_id).files.read("a") == "shared"
    assert not second.files.exists("a")
    first.set_timeout(1)
    eventually(lambda: not first.is_running())
    assert second.is_running() and second.kill() and not second.kill()
    with pytest.raises(e2b.NotFoundException):
        sdk.connect(second.sandbox_id)
    with pytest.raises(e2b.TimeoutException, match="was not found"):
        sh(second, "true")
    for bad in ({"template": "none"}, {"timeout": 10**6}, {"memory_mb": 10**6}):
        with pytest.raises(SandboxException, match="no template|max-lifetime|container_memory"):
            sdk.create(**bad)


def test_a_pause_freezes_the_processes(sdk):
    box = sdk.create()
    box.run_code("x = 42")
    box.commands.run("while :; do date +%s.%N >>ticks; sleep 0.02; done", background=True)
    eventually(lambda: box.files.exists("ticks"))
    assert box.pause() and not box.beta_pause() and not box.is_running()
    began, paused = time.time(), sdk.list(SandboxQuery(state=[e2b.SandboxState.PAUSED]))
    assert [it.sandbox_id for it in paused.next_items()] == [box.sandbox_id]
    time.sleep(0.5)
    ended = time.time()
    assert box.connect().run_code("x").text == "42"
    eventually(lambda: float(box.files.read("ticks").split()[-1]) > ended)
    assert not [it for it in box.files.read("ticks").split() if began < float(it) < ended]
    refused(box.pause, mode="filesystem")
    refused(box.connect, on_resume="reboot")
    box.pause()
    box.set_paused_retention(1)
    eventually(lambda: not sdk.list(SandboxQuery(state=[e2b.SandboxState.PAUSED])).next_items())

    sleeper = sdk.create(timeout=1, lifecycle={"on_timeout": "pause", "auto_resume": True})
    eventually(lambda: sleeper.get_info().state == "paused")
    assert sh(sleeper, "sleep 1.5; echo awake") == "awake" and sleeper.kill()


def test_snapshots_and_forks_have_the_files(sdk, server):
    # On fuse-overlayfs a snapshot is exported whole, which can outlast the SDK's default timeout.
    box = sdk.create(envs={"KEPT": "yes"}, timeout=900, request_timeout=600)
    sh(box, "echo 1 >a; sudo touch /opt/b")
    name = f"mine-{box.sandbox_id}"
    snapshot = box.create_snapshot(name)
    if sdk.kind.__name__ == "Sandbox":
        earlier, snapshot = snapshot, box.create_snapshot(name)
        assert sdk.list_snapshots(name=name).next_items() == [snapshot]
        assert sdk.delete_snapshot(earlier.snapshot_id)
    assert box.list_snapshots().next_items() == sdk.list_snapshots(name=name).next_items()
    assert box.list_snapshots().next_items() == [snapshot]
    sh(box, "echo 2 >a")
    copies = [sdk.create(name), *box.fork(count=2)]
    assert box.kill() and sdk.delete_snapshot(snapshot.snapshot_id)
    assert not sdk.delete_snapshot(snapshot.snapshot_id)
    look = "echo $(cat a) $KEPT $(stat -c %U a /opt/b); echo 3 >a"
    assert [sh(it, look) for it in copies] == [f"{n} yes user root" for n in (1, 2, 2)]
    refused(copies[0].create_snapshot, mode="full")
    assert all(it.kill() for it in copies)
    assert box.sandbox_id not in server.errand("snapshot", "list")


def test_commands(box):
    assert (
        sh(box, "echo $(id -un) $PWD $HOME $WHOLE $MY_TOKEN") == "user /home/user /home/user 1 kept"
    )
    assert sh(box, "sudo id -un; echo $A; pwd", envs={"A": "é'"}, cwd="/tmp") == "root\né'\n/tmp"
    assert sh(box, "id -un", user="root") == "root"
    pieces = []
    with pytest.raises(CommandExitException) as failed:
        sh(box, "seq 300000; echo no >&2; exit 3", on_stdout=pieces.append)
    assert (failed.value.exit_code, failed.value.stderr) == (3, "no\n")
    assert "".join(pieces).split() == list(map(str, range(1, 300001)))
    with pytest.raises(e2b.TimeoutException):
        sh(box, "sleep 600", timeout=0.5)
    eventually(lambda: not box.commands.list())
    for bad in ({"cwd": "/none"}, {"user": "none"}):
        with pytest.raises(e2b.InvalidArgumentException, match="none"):
            sh(box, "true", **bad)


def test_commands_in_the_background_take_input(box, prefix):
    first = box.commands.run("cat", background=True, stdin=True)
    first.disconnect()
    assert [(it.pid, it.args[-1]) for it in box.commands.list()] == [(first.pid, "cat")]
    again = box.commands.connect(first.pid)
    again.send_stdin("a")
    box.commands.send_stdin(first.pid, b"b")
    stream(box.commands, first.pid, "c", prefix)
    again.close_stdin()
    assert again.wait().stdout == "abc"

    one, two, three = (box.commands.run("cat", background=True, stdin=True) for _ in "123")
    box.commands.close_stdin(one.pid)
    assert one.wait().exit_code == 0 and two.kill() and box.commands.kill(three.pid)
    with pytest.raises(CommandExitException):
        two.wait()
    assert not box.commands.kill(three.pid) and box.commands.list() == []

    as_root, count = (
        box.commands.run("sudo sleep 777", background=True),
        "pgrep -fxc 'sleep 777' || :",
    )
    eventually(lambda: sh(box, count) == "1")
    assert as_root.kill() and sh(box, count) == "0"
    if not prefix:
        unread = box.commands.run("head -c 50M /dev/zero; touch went-on", background=True)
        eventually(lambda: box.files.exists("went-on"))
        with pytest.raises(SandboxException, match="was not read"):
            unread.wait()


def test_terminals(box, prefix):
    shown = bytearray()
    quiet, listening = ({"on_data": it} if prefix else {} for it in (len, shown.extend))
    terminal = box.pty.create(PtySize(rows=30, cols=100), envs={"A": "b"}, **quiet)
    again = box.pty.connect(terminal.pid, **listening)
    box.pty.resize(terminal.pid, PtySize(rows=40, cols=120))
    box.pty.send_stdin(terminal.pid, b"echo $A$TERM; stty size\n")
    stream(box.pty, terminal.pid, b"exit\n", prefix)
    assert again.wait(**{} if prefix else {"on_pty": shown.extend}).exit_code == 0
    assert b"bxterm-256color" in shown and b"40 120" in shown
    other = box.pty.create(PtySize(rows=30, cols=100), **quiet)
    assert box.pty.kill(other.pid) and not box.pty.kill(other.pid)


def test_files(box, prefix):
    async def joined(reader):
        return b"".join([it async for it in reader])

    files, large, odd = box.files, bytes(range(256)) * 20_000, 'd/a "b"; $(c) é\\.txt'
    assert files.write(odd, "é").path == f"/home/user/{odd}" and files.read(odd) == "é"
    with pytest.raises(e2b.InvalidArgumentException, match="ambiguous"):
        files.write_files([{"path": odd, "data": ""}] * 2)
    files.write_files([{"path": "b\\ é", "data": "again"}, {"path": "d/e/empty", "data": b""}])
    assert [files.read(it) for it in (odd, "b\\ é", "d/e/empty")] == ["é", "again", ""]
    for options in ({}, {"gzip": True}, {"use_octet_stream": False}):
        files.write("d/large", io.BytesIO(large), **options)
        assert files.read("d/large", format="bytes", gzip=True) == large
    reader = files.read("d/large", format="stream")
    whole = asyncio.run_coroutine_threadsafe(joined(reader), LOOP).result() if prefix else reader
    assert (whole if prefix else b"".join(whole)) == large

    sh(box, "ln -s e d/link; chmod 640 d/large; touch -d @1000000000 d/large")
    assert [(it.name, it.type) for it in files.list("d", depth=2)][1:] == [
        ("e", FileType.DIR),
        ("empty", FileType.FILE),
        ("large", FileType.FILE),
        ("link", FileType.SYMLINK),
    ]
    info = files.get_info("d/large")
    assert (info.size, info.mode, info.permissions) == (len(large), 0o640, "-rw-r-----")
    assert (info.owner, info.group, info.modified_time.timestamp()) == ("user", "user", 10**9)
    assert files.get_info("d/link").symlink_target == "e"
    assert files.make_dir("d/x/y") and not files.make_dir("d/x")
    assert files.rename("d/large", "d/new/name").path == "/home/user/d/new/name"
    files.write("/etc/mine", "root's", user="root")
    with pytest.raises(SandboxException, match="Permission denied"):
        files.write("/etc/mine", "user's")
    refused(files.write, "a", "b", metadata={"c": "d"})
    files.remove("d")
    assert not files.exists("d") and not files.exists("/etc/mine/x") and files.exists("/etc/mine")
    for call in (files.read, files.list, files.get_info):
        with pytest.raises(e2b.FileNotFoundException):
            call("d")


def test_a_url_has_one_right_on_one_file(box):
    upload, download = box.upload_url("by url"), box.download_url("by url", None, 60)
    assert httpx.post(upload, files={"file": b"sent"}).status_code == 200
    assert httpx.get(download).content == b"sent"
    expired, other = box.download_url("by url", None, -5), download.replace("by%20url", ".bashrc")
    assert [httpx.get(it).status_code for it in (upload, expired, other)] == [401] * 3
    assert httpx.post(download, files={"file": b""}).status_code == 401


def test_watches(box, prefix):
    events, top = [], "watched"
    box.files.make_dir(top)
    options = {"recursive": True, "include_entry": True}
    watch = box.files.watch_dir(top, *[events.append] * bool(prefix), **options)

    def until(last):
        def seen():
            events.extend([] if prefix else watch.get_new_events())
            return [(it.name, it.type.value) for it in events]

        eventually(lambda: last in seen())
        return seen()

    box.files.write(f"{top}/a", "1")
    assert until(("a", "write")) == [("a", "create"), ("a", "write")]
    assert events[-1].entry.size == 1
    sh(box, "chmod 600 a; mkdir -p d/e; touch d/e/f; mv a b; rm b", cwd=top)
    until(("d/e/f", "create"))
    assert {("a", "chmod"), ("a", "rename"), ("b", "create")} <= set(until(("b", "remove")))
    watch.stop()
    eventually(lambda: sh(box, "pgrep -fc 'watch /home/use[r]' || true") == "0")
    with pytest.raises(e2b.FileNotFoundException):
        box.files.watch_dir("none", *[events.append] * bool(prefix))


def test_git(box):
    git, here, there = box.git, "/home/user/repo", "/home/user/clone"
    git.configure_user("Ann", "ann@example.test")
    git.init("/home/user/origin", bare=True, initial_branch="main")
    git.init(here, initial_branch="main")
    box.files.write(f"{here}/a", "1")
    git.add(here)
    git.commit(here, "first")
    git.remote_add(here, "origin", "/home/user/origin")
    git.push(here, "origin", "main")
    git.clone(git.remote_get(here, "origin"), there)
    git.pull(there)
    git.create_branch(there, "other")
    git.checkout_branch(there, "main")
    assert git.branches(there).branches == ["main", "other"]
    git.delete_branch(there, "other")
    for undo in (lambda: git.restore(there, ["a"]), lambda: git.reset(there, "hard")):
        box.files.write(f"{there}/a", "2")
        assert not git.status(there).is_clean and undo() and box.files.read(f"{there}/a") == "1"
    git.set_config("a.b", "c")
    git.dangerously_authenticate("ann", "password", host="git.test")
    assert git.get_config("a.b") == "c" and "git.test" in box.files.read(".git-credentials")


def test_a_port_is_reached_with_the_traffic_token(box, server):
    box.files.write("www/index.html", "inside")
    web = box.commands.run("python3 -m http.server 8000 -b 127.0.0.1 -d www", background=True)
    token = {"e2b-traffic-access-token": box.traffic_access_token}

    def get(port, headers):
        return httpx.get(server.url, headers={"host": box.get_host(port), **headers})

    eventually(lambda: get(8000, token).text == "inside")
    assert get(8000, {}).status_code == 401 and "port is not open" in get(8001, token).text
    assert web.kill()


def test_network_rules_only_narrow_the_servers(sdk, host_port):
    reach = f"python3 -c 'import urllib.request as r; r.urlopen(\"http://localhost:{host_port}\")'"
    box = sdk.create(allow_internet_access=False)

    def reaches():
        return sh(box, f"{reach} 2>/dev/null && echo yes || true") == "yes"

    assert not reaches()
    for rules, is_open in (
        ({"allow_out": ["localhost"], "deny_out": [e2b.ALL_TRAFFIC]}, True),
        ({"deny_out": ["localhost"]}, False),
        ({}, True),
        ({"deny_out": [e2b.ALL_TRAFFIC]}, False),
    ):
        box.update_network(rules)
        assert reaches() == is_open, rules
    assert box.get_info().network["deny_out"] == [e2b.ALL_TRAFFIC]
    with pytest.raises(SandboxException, match="egress.allow"):
        box.update_network({"allow_out": ["other.test"]})
    refused(box.update_network, {"deny_out": ["10.0.0.0/8"]})
    refused(box.update_network, {"dns_servers": ["127.0.0.1"]})
    assert not reaches() and box.kill()


def test_cells(box):
    heard = []
    run = box.run_code("import sys\nx = 6\nprint('é\\u2028', x)\nprint(2, file=sys.stderr)\nx * 7")
    assert (run.text, run.logs.stdout, run.logs.stderr) == ("42", ["é\u2028 6\n"], ["2\n"])
    assert box.run_code("x;").results == [] and box.run_code("").error is None
    error = box.run_code("def f():\n    1 / 0\nf()", on_error=heard.append).error
    assert (error.name, error.value, heard) == ("ZeroDivisionError", "division by zero", [error])
    assert "1 / 0" in error.traceback and "_errand" not in error.traceback
    assert box.run_code("raise OSError('caf\\udce9')").error.value == "caf\\udce9"
    assert "needs IPython" in box.run_code("%%bash\necho a").error.value
    assert box.run_code("1 +").error.name == "SyntaxError"
    assert box.run_code("exit(3)").error.name == "SystemExit"
    show = "import os; os.environ.get('ONE'), os.environ['WHOLE']"
    assert box.run_code(show, envs={"ONE": "a"}).text == "('a', '1')"
    assert box.run_code(show).text == "(None, '1')"
    shell = 'for n in [x]:\n    !echo {n} $x $WHOLE\nnames = !echo a\nnames, """\n!text"""'
    run = box.run_code(shell)
    assert (run.logs.stdout, run.text) == (["6 6 1\n"], "(['a'], '\\n!text')")
    assert box.run_code("import asyncio\nawait asyncio.sleep(0, 5)").text == "5"

    # The cell ends only once its first line has arrived.
    waiting = "import os, time\nprint('first')\nwhile not os.path.exists('go'): time.sleep(0.01)"
    other = e2b.Sandbox.connect(box.sandbox_id)
    box.run_code(waiting, on_stdout=lambda _: other.files.write("go", ""))
    with pytest.raises(e2b.TimeoutException):
        box.run_code("while True: pass", timeout=0.5)
    assert box.run_code("x").text == "6"
    tools = box.run_code("import hermes_tools; hermes_tools.web_extract")
    assert tools.error.name == "AttributeError"
    assert box.run_code("os._exit(1)").error.name == "InterpreterEnded"
    assert box.run_code("x").error.name == "NameError"

    def timed_out_after_its_start():
        with pytest.raises(e2b.TimeoutException):
            box.run_code("open('began', 'w').close(); sum(range(10**12))", timeout=0.5)
        return box.files.exists("began")

    eventually(timed_out_after_its_start)
    assert "variables are gone" in "".join(box.run_code("1").logs.stderr)
    refused(box.run_code, "1", language="r")


def test_tables_and_figures(box):
    table = box.run_code("import pandas as pd\ndisplay('first')\npd.DataFrame({'a': [7]})").results
    assert [(it.text, it.is_main_result) for it in table] == [
        ("'first'", False),
        ("   a\n0  7", True),
    ]
    assert "<td>7</td>" in table[1].html
    box.run_code("import matplotlib.pyplot as plt")
    for ending in ("plt.plot([1, 2]);", "plt.plot([2]); plt.show()", "plt.subplots()[0]"):
        [figure] = box.run_code(ending).results
        assert figure.png.startswith("iVBOR") and "Figure" in figure.text
    assert box.run_code("1").results[0].png is None


def test_contexts(box):
    context = box.create_code_context(cwd="/tmp", language="python")
    assert box.run_code("import os; y = 1; os.getcwd()", context=context).text == "'/tmp'"
    box.run_code("os.chdir('/opt')", context=context)
    run = box.run_code("os.getcwd()", context=context)
    assert (run.text, run.execution_count) == ("'/opt'", 3)
    assert box.run_code("y").error.name == "NameError" and context in box.list_code_contexts()
    box.restart_code_context(context)
    assert box.run_code("y", context=context).error.name == "NameError"
    box.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        box.run_code("1", context=context)


def test_what_errand_lacks_is_refused(sdk, box, prefix):
    refused(sdk.create, mcp={"duckduckgo": {}})
    refused(sdk.create, volume_mounts={"/data": "one"})
    with pytest.raises(e2b.FileNotFoundException):
        box.get_mcp_token()
    assert box.get_mcp_url().endswith("/mcp")
    template, volume, secret = (
        watched(getattr(e2b, prefix + it)) for it in ("Template", "Volume", "Secret")
    )
    built = template.inner().from_base_image()
    for build in (template.build, template.build_in_background):
        refused(build, built, "name")
    refused(template.get_build_status, e2b.BuildInfo("t", "b", "n", "n"))
    for name in ("exists", "alias_exists", "get_info", "get_tags"):
        refused(getattr(template, name), "name")
    for name in ("assign_tags", "remove_tags"):
        refused(getattr(template, name), "name", ["tag"])
    assert not template.delete("name")
    for pages in (template.list(), template.list_builds("name"), secret.list()):
        refused(pages.next_items)
    for name in ("create", "update"):
        refused(getattr(secret, name), "name", "value")
    for name in ("destroy", "exists", "get_info"):
        refused(getattr(secret, name), "name")
    token = secret.iam_token(audience="a", token_type="JWT-SVID")
    refused(sdk.create, iam={"tokens": {"one": token}})
    rules = {"a.test": [{"transform": {"headers": {"key": secret.fill("name")}}}]}
    refused(sdk.create, network={"rules": rules})
    refused(volume.list)
    for name in ("create", "connect", "destroy", "get_info"):
        refused(getattr(volume, name), "name")


def test_every_method_has_been_called():
    # These work on the client alone, or on a volume, which cannot be had.
    exempt = {*dir(e2b.TemplateBase), "make_dir", "read_file", "write_file", "update_metadata"}
    exempt = {"Template": exempt, "Volume": exempt | {"exists", "remove"}}
    missing = [
        f"{kind.__module__}.{kind.__name__}.{name}"
        for kind in classes
        for name in dir(kind)
        if not name.startswith("_") and callable(getattr(kind, name))
        if (kind, name) not in called
        if name not in exempt.get(kind.__name__.removeprefix("Async"), ())
    ]
    assert missing == [] and len(classes) == 2 * len(PARTS) - 1
