"""errand's requests about the jobs that outlive it: `ACTION ROOT [ID [ARGUMENT]]`.

Each answer is a line of JSON on stdout. A failure is a line on stderr.
"""

import contextlib
import errno
import json
import os
import select
import signal
import sys
import time

sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))

import _errand_record as record
import scratch
from process_tree import ProcessTree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CHUNK = 32 << 10
WRITE_TIMEOUT = 10
# How many ended jobs are kept, and for how many seconds, with and without a report of the end.
MAX_ENDED = 64
KEPT_IF_SEEN = 30 * 60
KEPT = 7 * 24 * 3600


def say(message: object, data: bytes = b"") -> None:
    sys.stdout.buffer.write(json.dumps(message).encode() + b"\n" + data)
    sys.stdout.buffer.flush()


def start(root: str, name: str) -> None:
    from _errand_keeper import Keeper

    order = json.loads(sys.stdin.buffer.read().decode())
    order["cwd"] = os.getcwdb()
    os.makedirs(root, 0o700, exist_ok=True)
    survey(root)
    directory = os.path.join(root, name)
    os.mkdir(directory, 0o700)
    os.chdir(directory)
    report, reporter = os.pipe()
    if os.fork():
        os.close(reporter)
        outcome = os.read(report, 4096).decode(errors="replace") or "its keeper died"
        if not outcome.isdigit():
            scratch.remove(directory)
            sys.exit(outcome)
        return say(int(outcome))
    os.setsid()
    # The job gets the default for each of these, since a handler does not pass an exec.
    for number in ("HUP", "INT", "QUIT", "TERM", "PIPE", "XFSZ"):
        signal.signal(getattr(signal, "SIG" + number), lambda *_: None)
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(nothing, fd)
    try:
        keeper = Keeper(order)
    except OSError as error:
        os.write(reporter, str(error).encode(errors="replace"))
        return None
    with contextlib.suppress(OSError):
        os.write(reporter, b"%d" % keeper.pid)
    return keeper.run()


def is_elsewhere(about: "Any") -> bool:
    """Whether it was started on another host that has the same home directory."""
    return bool(about["boot"] != record.boot() and about["host"] != os.uname()[1])


def find_end(about: "Any") -> "Any":
    """None while the job runs, or may. If its keeper has died too, this writes the end down."""
    keeper = record.connect()
    if keeper:
        keeper.close()
    end = record.load("end")
    if end or keeper or record.leader_lives(about) or is_elsewhere(about):
        return end
    seconds = max(os.stat(".").st_mtime - about["started"], 0)
    end = {"code": None, "killed": os.path.exists("killed"), "seconds": seconds}
    record.write_end(end)
    return end


def age(path: str) -> float:
    try:
        return time.time() - os.stat(path).st_mtime
    except FileNotFoundError:
        return 0


def survey(root: str) -> "dict[str, Any]":
    """Removes what is old, and gives the other jobs by id. One of a later format is None."""
    jobs: "dict[str, Any]" = {}
    ended, old = [], []
    for name in sorted(os.listdir(root)):
        # Another errand may be removing it.
        with contextlib.suppress(OSError, KeyError, TypeError):
            os.chdir(os.path.join(root, name))
            about = record.load("record.json")
            if about and about["format"] != record.FORMAT:
                jobs[name] = None
                continue
            end = about and find_end(about)
            if not end and (not about or is_elsewhere(about)):
                old += [name] if age(".") > KEPT else []
            elif end and (age("end") > KEPT or age("seen") > KEPT_IF_SEEN):
                old.append(name)
            else:
                ended += [(os.path.exists("seen"), age("end"), name)] if end else []
                jobs[name] = dict(
                    about, age=max(time.time() - about["started"], 0), ended=bool(end)
                )
    os.chdir("/")
    for name in old + [name for _, _, name in sorted(ended)[MAX_ENDED:]]:
        jobs.pop(name, None)
        if name.startswith("proc_"):
            scratch.remove(os.path.join(root, name))
    return jobs


def send_output(offset: int) -> int:
    """Sends what the log has from `offset` on, and returns where that ends."""
    with contextlib.ExitStack() as stack:
        files = []
        for first in record.segments():
            with contextlib.suppress(FileNotFoundError):
                files.append((first, stack.enter_context(open(f"log.{first}", "rb", 0))))
        for first, file in files:
            offset = max(offset, first)
            file.seek(offset - first)
            for data in iter(lambda: file.read(CHUNK), b""):  # noqa: B023
                say({"output": [offset, len(data)]}, data)
                offset += len(data)
    return offset


def follow(about: "Any", offset: int) -> None:
    keeper = record.connect()
    if keeper:
        with keeper, contextlib.suppress(ConnectionResetError):
            offset = send_output(offset)
            say("current")
            while keeper.recv(CHUNK):
                offset = send_output(offset)
    send_output(offset)
    end = find_end(about)
    if not end:
        say("unkept")
        say("current")
    while not end:
        time.sleep(0.2)
        end = find_end(about)
    say({"end": end})


def write(data: bytes) -> None:
    written = 0
    try:
        fifo = os.open("input", os.O_WRONLY | os.O_NONBLOCK)
        while written < len(data):
            if not select.select([], [fifo], [], WRITE_TIMEOUT)[1]:
                return say({"full": written})
            with contextlib.suppress(BlockingIOError):
                written += os.write(fifo, data[written : written + CHUNK])
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENXIO, errno.EPIPE):
            raise
        return say({"closed": written or None})
    return say("written")


def tell_keeper(order: bytes) -> None:
    """Returns once the keeper has done it, if there is one."""
    keeper = record.connect()
    if keeper:
        with keeper, contextlib.suppress(ConnectionError):
            keeper.sendall(order)
            while keeper.recv(CHUNK):
                pass


def kill(about: "Any") -> None:
    tell_keeper(record.KILL)
    # With no keeper, the number is trusted only while it is still that process's.
    if not record.load("end") and record.leader_lives(about):
        with contextlib.suppress(OSError):
            os.close(record.create("killed"))
        tree, began = ProcessTree(about["pid"], None), time.monotonic()
        tree.signal(signal.SIGTERM, signal.SIGCONT)
        while tree.members() and time.monotonic() - began < 4:
            if time.monotonic() - began > 1:
                tree.signal(signal.SIGKILL)
            time.sleep(0.02)


def main(action: str, root: str, name: str = "", argument: str = "") -> None:
    if action == "list":
        return say(survey(root))
    if action == "start":
        return start(root, name)
    try:
        os.chdir(os.path.join(root, name))
        about = record.load("record.json")
    except FileNotFoundError:
        about = None
    if not about and action == "follow":
        return say({"end": {"code": None, "killed": False, "seconds": 0}})
    if not about:
        sys.exit("the job's record has been removed")
    if action == "follow":
        return follow(about, int(argument))
    if action == "write":
        return write(sys.stdin.buffer.read())
    if action == "close":
        tell_keeper(record.CLOSE_INPUT)
    else:
        kill(about)
    return say(None)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(str(error))
