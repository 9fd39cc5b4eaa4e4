"""Calls, programs and files."""

import asyncio
import errno
import http.client
import inspect
import os
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import Sleeper, eventually, png

import errand


def test_a_call_gives_a_dict_and_a_failure_is_one(session):
    result = session.call("terminal", {"command": "echo é; exit 3"})
    assert result == {"output": "é", "exit_code": 3, "error": None}
    assert (result.compact, result.images) == ("é\n[exit 3]", [])
    assert session.call("terminal", '{"command": "echo a"}')["output"] == "a"
    for tool, arguments, kind in [
        ("none", None, "unknown_tool"),
        ("\ud800", None, "invalid_argument"),
        ("terminal", "{", "invalid_argument"),
        ("terminal", {"command": "\ud800"}, "invalid_argument"),
        ("terminal", {"command": "true", "timeout": float("nan")}, "invalid_argument"),
        ("terminal", {"command": "x" * (81 << 20)}, "too_large"),
    ]:
        failed = session.call(tool, arguments)
        assert failed["error_kind"] == kind and kind in failed.compact


def test_schemas_come_in_each_format(session):
    assert session.tools()[0]["function"]["name"] == "terminal"
    assert session.tools("openai", strict=True)[0]["function"]["strict"]
    assert "input_schema" in session.tools("anthropic")[0]
    assert "inputSchema" in session.tools(format="mcp")[0]
    assert session.instructions.startswith("Commands run ")
    with pytest.raises(ValueError):
        session.tools("mcp", strict=True)


def test_pictures_come_beside_the_result(session):
    session.write_bytes("a.png", png())
    result = session.call("execute_code", {"code": "show_image('a.png'); show_image('a.png')"})
    assert result.images == [errand.Image(png(), "image/png")] * 2
    assert result.compact == "[images_shown: 2]"


def test_live_output_is_whole_and_a_call_can_be_stopped(session):
    pieces = {"stdout": b"", "stderr": b""}

    def take(name, piece):
        pieces[name] += piece

    code = "import sys, time; print('x' * 5_000_000); print('up', file=sys.stderr); time.sleep(600)"
    result = session.call(
        "execute_code",
        {"code": code},
        on_output=take,
        stop_when=lambda: all(b"\n" in it for it in pieces.values()),
    )
    assert result["status"] == "interrupted"
    assert pieces == {"stdout": b"x" * 5_000_000 + b"\n", "stderr": b"up\n"}


def test_events_arrive_and_outlive_a_cancelled_call(session):
    command = "until [ -e go ]; do sleep .1; done"
    job = session.call(
        "terminal", {"command": command, "background": True, "notify_on_complete": True}
    )
    assert list(session.events(timeout=0)) == []

    def give_up(*_):
        assert next(session.events())["session_id"] == job["session_id"]
        raise LookupError

    with pytest.raises(LookupError):
        session.call("terminal", {"command": "touch go; echo up; sleep 600"}, on_output=give_up)
    following = session.call("terminal", {"command": "rm go"})
    assert following["notifications"][0]["type"] == "completion"
    assert job["session_id"] in following.compact
    assert "notifications" not in session.call("terminal", {"command": "true"})


def test_exec_is_exact(session):
    data = random.Random(1).randbytes(9 << 20)
    done = session.exec(["sh", "-c", r"cat; printf '\377' >&2; exit 4"], input=data)
    assert done == errand.Completed(4, data, b"\xff")
    assert session.exec(["true"], input=data).exit_code == 0
    assert session.exec(["sh", "-c", "kill $$"]).exit_code == -15
    both = session.exec(["sh", "-c", 'echo "$A" >&2; pwd'], "/", {"A": "$x"}, merge_stderr=True)
    assert both.stdout == b"$x\n/\n"
    assert session.exec(["seq", "99999"], keep_last=6) == errand.Completed(0, b"99999\n", b"", True)


def test_failures_are_pythons_own(session):
    session.write_bytes("d/f", b"12345")
    for kind, attempt in [
        (FileNotFoundError, lambda: session.exec(["no-such-program"])),
        (PermissionError, lambda: session.exec(["d/f"])),
        (NotADirectoryError, lambda: session.exec(["true"], cwd="none")),
        (TypeError, lambda: session.exec("ls -l")),
        (ValueError, lambda: session.exec(["true"], timeout=0)),
        (FileNotFoundError, lambda: session.read_bytes("none")),
        (IsADirectoryError, lambda: session.read_bytes("d")),
        (IsADirectoryError, lambda: session.write_bytes("d", b"x" * (9 << 20))),
        (NotADirectoryError, lambda: session.list_dir("d/f")),
        (FileExistsError, lambda: session.make_dir("d/f")),
        (FileNotFoundError, lambda: session.remove("none")),
        (ValueError, lambda: session.remove("d/..")),
    ]:
        with pytest.raises(kind):
            attempt()
    with pytest.raises(TimeoutError) as late:
        session.exec(["sh", "-c", "echo up; sleep 600"], timeout=3)
    assert late.value.stdout == b"up\n"
    with pytest.raises(OSError) as device:
        session.read_bytes("/dev/zero")
    assert device.value.errno == errno.EINVAL
    for kind, attempt in [
        ("too_large", lambda: session.read_bytes("d/f", max_bytes=4)),
        ("invalid_argument", lambda: session.exec(["a\0"])),
        ("invalid_argument", lambda: session.exec(["true"], user="nobody-at-all")),
    ]:
        with pytest.raises(errand.Error) as failure:
            attempt()
        assert (failure.value.kind, failure.value.may_have_started) == (kind, False)


def test_files_and_trees_move(session, tmp_path):
    data = random.Random(2).randbytes(20 << 20)
    session.write_bytes("tree/-a b", data)
    session.write_bytes("tree/empty", b"")
    session.make_dir("tree/sub/deep")
    session.exec(["ln", "-s", "nowhere", "tree/link"])
    assert session.read_bytes("tree/-a b") == data
    listed = [(it.name, it.kind) for it in session.list_dir("tree")]
    assert listed == [
        ("-a b", "file"),
        ("empty", "file"),
        ("link", "symlink"),
        ("sub", "directory"),
    ]
    about = session.stat("tree/-a b")
    assert (about.size, about.path) == (len(data), session.stat(".").path + "/tree/-a b")

    assert session.download("tree", tmp_path).bytes == len(data)
    assert os.readlink(tmp_path / "tree/link") == "nowhere"
    session.remove("tree")
    session.upload(f"{tmp_path}/tree/.", "back")
    assert session.read_bytes("back/-a b") == data
    session.remove("back")
    assert not {"tree", "back"} & {it.name for it in session.list_dir()}


def test_a_slow_reader_holds_up_no_other_call(session):
    release, is_waiting = threading.Event(), threading.Event()

    def slowly(*_):
        is_waiting.set()
        release.wait()

    with ThreadPoolExecutor() as pool:
        flood = pool.submit(
            session.exec, ["sh", "-c", "head -c 50000000 /dev/zero; touch sent"], on_output=slowly
        )
        is_waiting.wait()
        assert session.exec(["sh", "-c", "sleep 2; test -e sent"]).exit_code == 1
        release.set()
        assert len(flood.result().stdout) == 50_000_000


@pytest.mark.parametrize("how", ["call", "exec"])
def test_a_cancelled_task_stops_its_work(session, how):
    sleeper = Sleeper(session)

    async def main():
        async with errand.AsyncSession() as own:
            work = (
                own.call("terminal", {"command": sleeper.command})
                if how == "call"
                else own.exec(["sh", "-c", sleeper.command])
            )
            task = asyncio.create_task(work)
            await asyncio.to_thread(eventually, sleeper.runs)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert not sleeper.runs()
            echoes = await asyncio.gather(*(own.exec(["echo", str(n)]) for n in range(20)))
            assert [int(done.stdout) for done in echoes] == list(range(20))

    asyncio.run(main())


def test_closing_ends_the_work_and_the_events(session):
    own, sleeper = errand.Session(), Sleeper(session)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(own.exec, ["sh", "-c", sleeper.command])
        events = pool.submit(list, own.events())
        eventually(sleeper.runs)
        own.close()
        own.close()
        assert not sleeper.runs() and events.result() == []
        assert running.exception() or running.result().exit_code != 0
    assert "closed" in own.call("terminal", {"command": "true"})["error"]
    with pytest.raises(errand.Error, match="closed"):
        own.stat(".")


def test_the_two_sessions_have_the_same_documented_methods():
    def public(kind):
        return {name: it for name, it in vars(kind).items() if not name.startswith("_")}

    plain, awaited = public(errand.Session), public(errand.AsyncSession)
    assert plain.keys() == awaited.keys()
    for name, method in plain.items():
        assert inspect.signature(method).parameters == inspect.signature(awaited[name]).parameters
        assert method.__doc__


def test_the_allowed_hosts_change_while_a_session_runs(tmp_path):
    config = {"terminal": {"cwd": str(tmp_path)}, "egress": {"enforce": False, "allow": []}}
    with socket.create_server(("127.0.0.1", 0)) as server, errand.Session(config) as session:
        entry = f"127.0.0.1:{server.getsockname()[1]}"
        curl = f"curl -sp --noproxy '' -m 1 -w '%{{http_connect}}' http://{entry}"
        refused = session.call("terminal", {"command": curl})
        assert refused["output"] == "403" and f"allow {entry}`" in refused["notice"]
        session.set_egress([entry])
        assert session.call("terminal", {"command": curl})["output"] == "200"
        with pytest.raises(errand.Error, match="is no host"):
            session.set_egress(["https://example.com"])


def test_a_forward_reaches_a_server_until_it_is_closed(session):
    session.write_bytes("page", b"served")
    command = "python3 -m http.server -b 127.0.0.1 0"
    job = session.call("terminal", {"command": command, "background": True})
    wait = {"action": "wait", "session_id": job["session_id"], "pattern": "/) ..."}
    port = int(session.call("process", wait)["output"].split(" port ")[1].split()[0])
    with session.forward(port) as forward:
        connection = http.client.HTTPConnection(forward.address)
        connection.request("GET", "/page")
        assert connection.getresponse().read() == b"served"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", forward.port))
