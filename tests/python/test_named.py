"""Programs that join a named session."""

import os
import subprocess
import sys
import tempfile

import pytest
from support import Sleeper, eventually

import errand

NOTEBOOK = {"code_execution.persistent": True}


def join(**options):
    return errand.Session(name="work", overrides=NOTEBOOK, **options)


def cli(*words):
    argv = [os.environ["ERRAND_BINARY"], "--set", "code_execution.persistent=true", *words]
    return subprocess.run(argv, capture_output=True, text=True).stdout


@pytest.fixture(autouse=True)
def sessions(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        monkeypatch.setenv("ERRAND_SESSIONS_DIR", directory)
        yield
        cli("session", "close", "work")


def run(session, code):
    return session.call("execute_code", {"code": code})["output"]


def test_the_interpreter_outlives_each_worker():
    worker = f"""
import errand, os
session = errand.Session(name="work", overrides={NOTEBOOK})
session.call("execute_code", {{"code": "n = globals().get('n', 0) + 1"}})
os.kill(os.getpid(), 9)
"""
    workers = [subprocess.Popen([sys.executable, "-c", worker]) for _ in range(6)]
    assert [it.wait() for it in workers] == [-9] * 6
    with join() as session:
        assert run(session, "print(n)") == "6\n"
        session.write_bytes("large", data := os.urandom(5 << 20))
    assert "6" in cli(
        "--session", "work", "call", "--compact", "execute_code", '{"code": "print(n)"}'
    )
    with join() as one, join() as other:
        assert one.read_bytes("large") == data
        with pytest.raises(errand.Error, match="differs in code_execution.persistent"):
            errand.Session(name="work")
        one.end()
        assert "error" in other.call("terminal", {"command": "true"})
    with join() as anew:
        assert "NameError" in run(anew, "n")
    with pytest.raises(errand.Error, match="name a session"):
        errand.Session(name="--help")


def test_a_workers_tools_policy_and_programs_are_its_own():
    def answer() -> int:
        """The answer."""
        return 42

    with join() as plain:
        sleeper = Sleeper(plain)
        with join(tools=[answer], policy=lambda call: call.tool != "terminal") as special:
            assert run(special, "import hermes_tools as t; x = t.answer()['result']") == ""
            assert special.call("terminal", {"command": "true"})["error_kind"] == "denied"
            assert plain.call("terminal", {"command": "true"})["exit_code"] == 0
            assert plain.call("answer")["error_kind"] == "unknown_tool"
            special.spawn(["sh", "-c", sleeper.command])
            eventually(sleeper.runs)
        eventually(lambda: not sleeper.runs())
        assert run(plain, "print(x, hasattr(t, 'answer'))") == "42 False\n"
