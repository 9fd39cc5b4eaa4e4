"""A handle on a running program, and the names, owners and links of files."""

import asyncio
import json
import os
import signal
import threading
from pathlib import Path

import pytest
from support import eventually

import errand

IS_BARE = (
    json.loads(Path(os.environ["ERRAND_CONFIG"]).read_text())["terminal"].get("resident") is False
)


def read_until(process, end):
    output = b""
    while end not in output:
        output += process.receive(60)[1]
    return output


def test_a_program_is_talked_to(session):
    script = "while read -r line; do echo got $line; echo also >&2; done; exit 3"
    with session.spawn(["sh", "-c", script]) as process:
        with pytest.raises(TimeoutError):
            process.receive(0.05)
        with pytest.raises(TimeoutError):
            process.wait(0.05)
        process.write("one\n")
        assert {process.receive(60), process.receive(60)} == {
            ("stdout", b"got one\n"),
            ("stderr", b"also\n"),
        }
        assert process.exit_code is None
        process.write(b"two\n")
        process.close_stdin()
        assert (process.wait(), process.exit_code) == (3, 3)
        assert b"".join(piece for name, piece in process if name == "stdout") == b"got two\n"
        with pytest.raises(BrokenPipeError):
            process.write("three\n")
    with pytest.raises(FileNotFoundError):
        session.spawn(["no-such-program"])


def test_bytes_pass_whole_in_both_directions(session):
    data = os.urandom(1 << 20) * 24
    with session.spawn(["cat"]) as process:
        threading.Thread(target=lambda: (process.write(data), process.close_stdin())).start()
        assert b"".join(piece for _, piece in process) == data


@pytest.mark.skipif(IS_BARE, reason="the shells that wait for a bare process hold its stdin open")
def test_input_is_dropped_once_the_program_has_closed_its_stdin(session):
    with session.spawn(["sh", "-c", "exec <&-; echo up; sleep 600"]) as deaf:
        read_until(deaf, b"up")
        deaf.write(bytes(24 << 20))
        assert deaf.exit_code is None


def test_a_terminal_is_resized(session):
    with session.spawn(["sh", "-c", "stty size; read x; stty size"], terminal=(30, 100)) as process:
        read_until(process, b"30 100")
        process.resize(40, 120)
        process.write("\n")
        read_until(process, b"40 120")
        assert process.wait() == 0


def test_signals_arrive_and_a_kill_ends_the_tree(session):
    script = "trap 'echo usr1' USR1; trap 'echo int' INT; echo up; while :; do sleep 0.05; done"
    with session.spawn(["sh", "-c", script], merge_stderr=True) as process:
        read_until(process, b"up")
        for number, word in ((signal.SIGUSR1, b"usr1"), (signal.SIGINT, b"int")):
            process.send_signal(number)
            read_until(process, word)
        process.kill()
        assert process.wait() in (-signal.SIGTERM, 128 + signal.SIGTERM)
    with session.spawn(["sleep", "600"]) as left:
        assert session.exec(["sh", "-c", f"kill -0 {left.pid}"]).exit_code == 0
    eventually(lambda: session.exec(["sh", "-c", f"kill -0 {left.pid}"]).exit_code)
    with pytest.raises(errand.ExecTimeout):
        session.spawn(["sleep", "600"], timeout=0.1).wait()


def test_tasks_read_and_wait_at_once():
    async def main():
        async with errand.AsyncSession() as session, await session.spawn(["cat"]) as process:
            waiting = asyncio.create_task(process.wait())
            for number in range(30):
                await process.write(f"{number}")
                assert await process.receive() == ("stdout", f"{number}".encode())
            await process.close_stdin()
            assert [piece async for piece in process] == [] and await waiting == 0

    asyncio.run(main())


def test_files_have_owners_links_and_new_names(session):
    script = "mkdir -p d/e full/x empty; echo 1 >-a; echo 2 >b; ln -s 'to d\n' odd; ln -s d link"
    ids = session.exec(["sh", "-c", f"{script}; id -u; id -g"]).stdout.split()
    assert [session.stat("b").uid, session.stat("b").gid] == list(map(int, ids))
    assert session.stat("odd", follow_symlinks=False).link_target == "to d\n"
    links = {it.name: it.link_target for it in session.list_dir(follow_symlinks=False)}
    assert (links["link"], links["b"], session.stat("link").link_target) == ("d", None, None)
    if ids[0] == b"0":
        session.set_owner("link", "daemon:5")
        link = session.stat("link", follow_symlinks=False)
        assert (link.uid, link.gid, session.stat("d").uid) == (1, 5, 0)

    session.rename("-a", "b")
    session.rename("b", "link")
    session.rename("d", "empty")
    assert session.read_bytes("link") == b"1\n" and session.stat("empty/e").kind == "directory"
    for source, destination, refusal in (
        ("gone", "x", FileNotFoundError),
        ("link", "full", IsADirectoryError),
        ("empty", "link", NotADirectoryError),
        ("empty", "full", (OSError, errand.Error)),
        ("empty", "empty/e", errand.Error),
    ):
        with pytest.raises(refusal):
            session.rename(source, destination)
    assert [it.name for it in session.list_dir()] == ["empty", "full", "link", "odd"]
    assert session.stat("empty/e") and session.stat("full/x")
