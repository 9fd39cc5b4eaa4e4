"""The one errand process: who shares it, and what happens when either side dies."""

import gc
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import Sleeper, eventually

import errand

STARTS_WORK = """
import os, sys, errand
session = errand.Session()
session.exec(["true"])
if os.fork() == 0:
    # A forked child must not keep errand alive, nor use its parent's session.
    print(session.call("terminal", {"command": "true"})["error_kind"], end=" ")
    print(errand.Session().exec(["true"]).exit_code, flush=True)
    sys.stdin.read()
    os._exit(0)
try:
    session.call("terminal", {"command": sys.argv[1]})
except KeyboardInterrupt:
    print(session.call("terminal", {"command": "echo on"})["output"], flush=True)
    sys.stdin.read()
"""


def process_of(session):
    return session._core._channel.link.process


def test_hundreds_of_sessions_share_one_process(session):
    count = 200 if session.backend == "local" else 10
    sessions = [errand.Session() for _ in range(count)]
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda n: sessions[n].call("terminal", {"command": f"N={n}"}), range(count)))
        said = pool.map(lambda it: it.call("terminal", {"command": "echo $N"})["output"], sessions)
        assert list(map(int, said)) == list(range(count))
        assert len({process_of(it).pid for it in sessions}) == 1
        list(pool.map(errand.Session.close, sessions))


def test_a_new_session_sees_the_directory_and_variables_of_now(monkeypatch, tmp_path):
    old = errand.Session({})
    monkeypatch.setenv("HUE", "red")
    monkeypatch.chdir(tmp_path)
    with errand.Session({"terminal": {"auto_source_bashrc": False}}) as new:
        assert new.exec(["sh", "-c", "echo $HUE; pwd"]).stdout == f"red\n{tmp_path}\n".encode()
    assert old.stat("/").kind == "directory"
    old.close()
    eventually(lambda: process_of(old).poll() == 0)


def test_errands_death_is_an_error_and_no_hang(session, monkeypatch):
    monkeypatch.setenv("ANOTHER_PROCESS", "1")
    doomed, sleeper = errand.Session(), Sleeper(session)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(doomed.exec, ["sh", "-c", sleeper.command])
        events = pool.submit(list, doomed.events())
        eventually(sleeper.runs)
        process_of(doomed).kill()
        failure = running.exception()
        assert (failure.kind, failure.may_have_started, events.result()) == (
            "backend_lost",
            True,
            [],
        )
    assert "errand process has ended" in doomed.call("terminal", {"command": "true"})["error"]
    doomed.close()
    eventually(lambda: not sleeper.runs())
    with errand.Session() as new:
        assert new.exec(["true"]).exit_code == 0


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_and_pythons_death_stop_the_work(session, sent):
    sleeper, pipe = Sleeper(session), subprocess.PIPE
    code = "import signal; signal.signal(2, signal.default_int_handler)" + STARTS_WORK
    argv = [sys.executable, "-W", "ignore", "-c", code, sleeper.command]
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, text=True) as python:
        assert python.stdout.readline() == "backend_lost 0\n"
        eventually(sleeper.runs)
        python.send_signal(sent)
        if sent == signal.SIGINT:
            assert python.stdout.readline() == "on\n" and not sleeper.runs()
        eventually(lambda: not sleeper.runs())


def test_a_forgotten_session_is_closed(session):
    sleeper = Sleeper(session)
    forgotten = errand.Session()
    forgotten.call("terminal", {"command": sleeper.command, "background": True})
    eventually(sleeper.runs)
    del forgotten
    gc.collect()
    eventually(lambda: not sleeper.runs())


def test_bulk_bytes_are_not_held_by_errand(session):
    data = bytes(120 << 20)
    session.write_bytes("big", data)
    assert session.read_bytes("big") == data
    assert int(session.exec(["wc", "-c"], input=data).stdout) == len(data)
    session.remove("big")
    status = Path(f"/proc/{process_of(session).pid}/status").read_text()
    assert int(status.partition("VmHWM:")[2].split()[0]) < 90_000


def test_a_missing_or_foreign_binary_is_named(monkeypatch):
    for binary, said in [("/none", "cannot start /none"), ("true", "errand process has ended")]:
        monkeypatch.setenv("ERRAND_BINARY", binary)
        with pytest.raises(errand.Error, match=said):
            errand.Session()
