"""Frames to and from the host. `frame.rs` defines them."""

import _thread
import errno
import os
import sys

import codec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    from events import Loop

DATA, END, CREDIT, UNWANTED, PING, STARTED, EXITED, REPLY, FAIL = range(1, 10)
HELLO, OPEN, CANCEL, SIGNAL, RESIZE, BYE = range(10, 16)
MAIN, ERRORS, SIDE, MAIL = range(4)

HEADER = 10
MAX_DATA = 64 << 10
MAX_PAYLOAD = 1 << 20
PROCESS_WINDOW = 256 << 10
BULK_WINDOW = 2 << 20
MAX_SIDE = 8 << 20
# Workers block while this much is unsent, so that bulk data cannot delay a small reply for long.
MAX_BACKLOG = 128 << 10
WIDE_PIPE = 512 << 10
F_SETPIPE_SZ = 1031


class Failure(Exception):
    """An error for the host. `kind` is an errno's name or an `error_kind` word, like `changed`."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def as_failure(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, OSError) and error.errno:
        message = error.strerror or os.strerror(error.errno)
        if isinstance(error.filename, (str, bytes)):
            message = f"{os.fsdecode(error.filename)}: {message}"
        return Failure(errno.errorcode.get(error.errno, "failed"), message)
    kind = "invalid_argument" if isinstance(error, ValueError) else "failed"
    return Failure(kind, f"{type(error).__name__} on the target: {error}")


class Notifier:
    """Wakes one thread. If `notify` comes first, the next `wait` returns at once."""

    def __init__(self) -> None:
        self.lock = _thread.allocate_lock()
        self.lock.acquire()

    def wait(self) -> None:
        self.lock.acquire()

    def notify(self) -> None:
        if self.lock.locked():
            self.lock.release()


class Wire:
    """The stream to the host. Any thread may send; only the loop receives."""

    def __init__(self, loop: "Loop", receive: "Callable[[int, int, int, bytes], None]") -> None:
        self.loop = loop
        self.receive = receive
        self.streams: "dict[int, Stream]" = {}
        self.lock = _thread.allocate_lock()
        self.unsent = bytearray()
        self.unparsed = bytearray()
        # Reused, since a new buffer of this size would cost an mmap and a munmap on every read.
        self.read_buffer = memoryview(bytearray(256 << 10))
        self.blocked: "list[Notifier]" = []
        self.disconnected = False
        self.widened: "set[int]" = set()
        # Move the stream off descriptors 0 and 1, so that no stray print or child can touch it.
        self.input, self.output = os.dup(0), os.dup(1)
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, 0)
        os.dup2(null, 1)
        os.close(null)
        self.wakeup_reader, self.wakeup_writer = os.pipe()
        for fd in (self.input, self.output, self.wakeup_reader, self.wakeup_writer):
            os.set_blocking(fd, False)
        loop.watch(self.input, self.read)
        loop.watch(self.wakeup_reader, self.clear_wakeup)

    def read(self) -> None:
        try:
            count = os.readv(self.input, [self.read_buffer])
        except BlockingIOError:
            return
        except OSError:
            count = 0
        if not count:
            self.disconnected = True
        elif count >= MAX_DATA:
            self.widen(self.input)
        buffer = self.unparsed
        buffer += self.read_buffer[:count]
        while len(buffer) >= HEADER:
            end = HEADER + int.from_bytes(buffer[:4], "big")
            if len(buffer) < end:
                break
            number, kind, lane = int.from_bytes(buffer[4:8], "big"), buffer[8], buffer[9]
            payload = bytes(memoryview(buffer)[HEADER:end])
            del buffer[:end]
            self.receive(number, kind, lane, payload)

    def send(self, number: int, kind: int, lane: int, payload: "bytes | memoryview") -> None:
        """Queues a frame, or drops it if its stream has already ended."""
        header = (len(payload) << 48 | number << 16 | kind << 8 | lane).to_bytes(HEADER, "big")
        with self.lock:
            if number and number not in self.streams:
                return
            if kind in (REPLY, FAIL):
                del self.streams[number]
            self.unsent += header
            self.unsent += payload

    def write(self) -> bool:
        """Writes as much as possible without blocking, and returns whether all was written."""
        with self.lock:
            try:
                if len(self.unsent) >= MAX_DATA:
                    self.widen(self.output)
                if self.unsent and not self.disconnected:
                    del self.unsent[: os.write(self.output, self.unsent)]
            except BlockingIOError:
                pass
            except OSError:
                self.disconnected = True
            if self.disconnected:
                self.unsent.clear()
            while self.blocked and len(self.unsent) < MAX_BACKLOG:
                self.blocked.pop().notify()
            return not self.unsent

    def widen(self, fd: int) -> None:
        """Enlarges a pipe, since a full data frame does not fit the default size and would block.

        Large pipes count against a per-user quota, so this is done only once bulk data flows.
        """
        if fd not in self.widened and sys.platform == "linux":
            self.widened.add(fd)
            try:
                __import__("fcntl").fcntl(fd, F_SETPIPE_SZ, WIDE_PIPE)
            except (ImportError, OSError):
                # It is a socket, or the quota is spent.
                return

    def flush(self) -> None:
        """Called by the loop once per turn, so that several frames share one write."""
        if self.write():
            self.loop.forget(self.output)
        else:
            self.loop.watch(self.output, self.flush, writing=True)

    def push(self) -> None:
        """For workers: writes now, and leaves the rest to the loop."""
        if not self.write():
            try:
                os.write(self.wakeup_writer, b"!")
            except BlockingIOError:
                return

    def clear_wakeup(self) -> None:
        try:
            os.read(self.wakeup_reader, 4096)
        except BlockingIOError:
            return

    def await_room(self) -> None:
        with self.lock:
            if len(self.unsent) < MAX_BACKLOG:
                return
            notifier = Notifier()
            self.blocked.append(notifier)
        notifier.wait()


class Stream:
    """One process or operation, from the host's OPEN to its last frame."""

    def __init__(self, link: Wire, number: int) -> None:
        self.link = link
        self.number = number
        link.streams[number] = self

    def receive(self, kind: int, lane: int, payload: bytes) -> None:
        raise NotImplementedError

    def send(self, kind: int, lane: int = MAIN, payload: "bytes | memoryview" = b"") -> None:
        self.link.send(self.number, kind, lane, payload)

    def grant(self, lane: int, count: int) -> None:
        self.send(CREDIT, lane, count.to_bytes(4, "big"))

    def finish(self, reply: object) -> None:
        payload = codec.encode(reply)
        if len(payload) > MAX_PAYLOAD:
            self.fail(Failure("too_large", "the reply is over a megabyte: ask for less"))
        else:
            self.send(REPLY, MAIN, payload)

    def fail(self, error: Exception) -> None:
        failure = as_failure(error)
        message = str(failure)
        if len(message) > 8192:
            message = message[:4096] + "..." + message[-4096:]
        self.send(FAIL, MAIN, codec.encode([failure.kind, message]))
