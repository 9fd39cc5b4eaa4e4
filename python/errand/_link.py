"""The errand process that sessions share, and the frames to and from it.

`src/serve/rpc/` is the other end. One thread reads and one writes all but the smallest frames,
so that an interrupt can never leave half a frame, and no caller blocks on the socket.
"""

import atexit
import contextlib
import itertools
import json
import os
import queue
import socket
import struct
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ._types import Error

PROTOCOL = "3"
HEADER = struct.Struct(">BIII")
MAX_FRAME = 80 << 20
# A Unix socket takes this much whole or not at all.
SMALL_FRAME = 2048
NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
AT_ONCE = int(socket.MSG_DONTWAIT | NO_SIGNAL)
# The seconds that errand gets to release its sandboxes when Python exits.
LAST_WAIT = 30


class Kind:
    """Not an enum, whose members are slow to look up."""

    REQUEST = 0
    REPLY = 1
    FAILURE = 2
    CANCEL = 3
    DATA = 4
    ERRORS = 5
    MORE = 6
    EVENT = 7
    ASK = 8
    ANSWER = 9
    WITHDRAW = 10


@dataclass(slots=True)
class Frame:
    kind: int
    id: int
    json: Any
    data: bytes


ENCODER = json.JSONEncoder(allow_nan=False, default=os.fspath)
DECODER = json.JSONDecoder()


def encode(value: object) -> bytes:
    return ENCODER.encode(value).encode()


def find_binary() -> str:
    if named := os.environ.get("ERRAND_BINARY"):
        return named
    # This is where a venv has it. Asking the wheel's record takes longer than starting a sandbox.
    prefix, found, _ = __file__.rpartition(f"/lib/python3.{sys.version_info.minor}/site-packages/")
    if found and os.path.isfile(f"{prefix}/bin/errand"):
        return f"{prefix}/bin/errand"
    from importlib import metadata

    with contextlib.suppress(metadata.PackageNotFoundError):
        for file in metadata.files("errand-runtime") or []:
            # `pip install --target` moves the binary, and does not say so.
            for path in map(str, (file.locate(), os.path.dirname(__file__) + "/../bin/errand")):
                if file.name == "errand" and os.path.isfile(path):
                    return path
    why = "the errand binary is missing: reinstall errand-runtime, or set ERRAND_BINARY"
    raise Error(why, "backend_unavailable")


class Link:
    def __init__(self, name: str | None = None) -> None:
        """With a name, errand connects it to that named session."""
        self.surroundings = surroundings()
        binary = find_binary()
        self.socket, theirs = socket.socketpair()
        self.socket.settimeout(None)
        try:
            # In a session of its own, so that the terminal's Ctrl-C reaches only Python.
            self.process = subprocess.Popen(
                [binary, "serve", PROTOCOL, *([] if name is None else ["--join", "--", name])],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError as why:
            self.socket.close()
            raise Error(f"cannot start {binary}: {why}", "backend_unavailable") from why
        finally:
            theirs.close()
        self.ids = itertools.count(1)
        # What takes the frames of each open request. It runs on the reader thread.
        self.receivers: dict[int, Callable[[Frame], None]] = {}
        # What withdraws each question that a tool or a policy has yet to answer.
        self.asked: dict[int, Callable[[], None]] = {}
        # A frame stays here until all of it is sent. `orders` wakes the writer, and None ends it.
        self.unsent: deque[bytes] = deque()
        self.orders: queue.SimpleQueue[bool | None] = queue.SimpleQueue()
        self.sending = threading.RLock()
        self.why_gone = ""
        self.is_shared = name is None
        for work in (self.read, self.write):
            threading.Thread(target=work, name=f"errand-{work.__name__}", daemon=True).start()

    def send(self, kind: int, number: int, text: bytes = b"", data: bytes = b"") -> None:
        if len(text) + len(data) > MAX_FRAME:
            raise Error("the message is over 80 MiB: move data with write_bytes", "too_large")
        frame = b"".join((HEADER.pack(kind, number, len(text), len(data)), text, data))
        with self.sending:
            if len(frame) <= SMALL_FRAME and not self.unsent:
                try:
                    self.socket.send(frame, AT_ONCE)
                    return
                except OSError:
                    pass
            self.unsent.append(frame)
            self.orders.put(True)

    def request(
        self, receiver: Callable[[Frame], None], number: int, text: bytes, data: bytes
    ) -> None:
        """The receiver's last frame is a reply or a failure, whatever becomes of errand."""
        self.receivers[number] = receiver
        try:
            if self.why_gone:
                raise Error(self.why_gone, "backend_lost")
            self.send(Kind.REQUEST, number, text, data)
        except Error:
            self.receivers.pop(number, None)
            raise

    def write(self) -> None:
        with contextlib.suppress(OSError):
            while self.orders.get():
                while self.unsent:
                    self.socket.sendall(self.unsent[0], NO_SIGNAL)
                    self.unsent.popleft()
            self.socket.shutdown(socket.SHUT_WR)

    def read(self) -> None:
        # Not `makefile`, which would keep a forked child from closing the socket.
        stream = open(self.socket.fileno(), "rb", 1 << 16, closefd=False)
        try:
            while len(header := stream.read(HEADER.size)) == HEADER.size:
                kind, number, text_size, data_size = HEADER.unpack(header)
                text, data = stream.read(text_size), stream.read(data_size)
                if len(data) < data_size:
                    break
                self.deliver(Frame(kind, number, DECODER.raw_decode(text.decode())[0], data))
        except (OSError, ValueError):
            pass
        finally:
            self.end()

    def deliver(self, frame: Frame) -> None:
        receiver: Callable[[Frame], None] | None
        if frame.kind == Kind.WITHDRAW:
            return self.asked.pop(frame.id, lambda: None)()
        if frame.kind in (Kind.REPLY, Kind.FAILURE):
            receiver = self.receivers.pop(frame.id, None)
        else:
            owner = frame.json["session"] if frame.kind == Kind.ASK else frame.id
            receiver = self.receivers.get(owner)
        if receiver:
            receiver(frame)
        self.leave_if_unused()

    def leave_if_unused(self) -> None:
        if not self.is_shared and not self.receivers:
            self.orders.put(None)

    def end(self) -> None:
        self.orders.put(None)
        try:
            how = f" with code {self.process.wait(1)}"
        except subprocess.TimeoutExpired:
            how = ""
        self.why_gone = (
            f"the errand process has ended{how}, and its work with it: open a new session"
        )
        failure = {"kind": "backend_lost", "message": self.why_gone, "may_have_started": True}
        for number in list(self.receivers):
            self.deliver(Frame(Kind.FAILURE, number, failure, b""))
        for number in list(self.asked):
            self.deliver(Frame(Kind.WITHDRAW, number, None, b""))
        self.process.wait()
        self.socket.close()
        with contextlib.suppress(ValueError):
            links.remove(self)


def surroundings() -> tuple[str, dict[str, str]]:
    try:
        return os.getcwd(), dict(os.environ)
    except FileNotFoundError:
        return "", dict(os.environ)


# The last is the one that new sessions share.
links: list[Link] = []
lock = threading.Lock()


def shared_link() -> Link:
    """Hold `lock`. A session must see the directory and the variables of now, which a process that
    started before a change does not have."""
    last = links[-1] if links else None
    if last and last.is_shared and not last.why_gone and last.surroundings == surroundings():
        return last
    if last:
        last.is_shared = False
        last.leave_if_unused()
    links.append(link := Link())
    return link


def named_link(name: str) -> Link:
    """Hold `lock`."""
    links.insert(0, link := Link(name))
    return link


@atexit.register
def leave() -> None:
    remaining = links[:]
    for link in remaining:
        link.orders.put(None)
    for link in remaining:
        with contextlib.suppress(subprocess.TimeoutExpired):
            link.process.wait(LAST_WAIT)


def forget_after_fork() -> None:
    """The socket's end tells errand that its parent has gone, so a child must not hold it."""
    global lock
    lock = threading.Lock()
    for link in links:
        link.why_gone = "this session belongs to the process that forked this one: open a new one"
        link.sending = threading.RLock()
        link.socket.close()
    links.clear()


os.register_at_fork(after_in_child=forget_after_fork)
