"""Operations: blocking functions that the host calls by name, each in a worker thread.

    @operation("size")
    def size(call: Call) -> int:
        return os.stat(call.args["path"]).st_size

In the module `files`, that is the operation `files.size`. What it returns goes to the host as
JSON, of up to a megabyte; bulk goes through `call.read()` and `call.write()`. An `OSError` or a
`Failure` becomes a typed error. Strings are in the filesystem's encoding, in both directions:
they serve as paths as they are, and `os.fsencode` gives the host's UTF-8.
"""

import _thread

import wire
from wire import Failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    Operation = Callable[["Call"], object]

MAX_WORKERS = 256
MAX_IDLE_WORKERS = 8

OPERATIONS: "dict[str, Operation]" = {}


class Cancelled(BaseException):
    """The host has abandoned the call. Clean up in `finally`."""


def operation(name: str) -> "Callable[[Operation], Operation]":
    def register(function: "Operation") -> "Operation":
        OPERATIONS[function.__module__ + "." + name] = function
        return function

    return register


class Call(wire.Stream):
    """One run of an operation. Long work that neither reads nor writes must call `check`."""

    def __init__(self, link: wire.Wire, number: int, name: str, args: "Any") -> None:
        super().__init__(link, number)
        self.name = name
        self.args = args
        self.cancelled = False
        self._changed = wire.Notifier()
        self._chunks: "list[bytes]" = []
        self._ended = self._broken = self._unwanted = False
        # Only the loop changes `_granted` and only the worker `_sent`, so neither needs a lock.
        self._granted = wire.BULK_WINDOW
        self._sent = self._owed = 0

    def check(self) -> None:
        """Raises `Cancelled` if the host no longer wants the result."""
        if self.cancelled:
            raise Cancelled

    def read(self) -> bytes:
        """The next piece of the upload, or empty bytes once the upload is complete."""
        while not (self._chunks or self._ended or self.cancelled):
            self._changed.wait()
        self.check()
        if not self._chunks:
            if self._broken:
                raise Cancelled
            return b""
        chunk = self._chunks.pop(0)
        self._owed += len(chunk)
        if self._owed >= wire.BULK_WINDOW // 4:
            self.grant(wire.MAIN, self._owed)
            self._owed = 0
            self.link.push()
        return chunk

    def write(self, data: "bytes | bytearray | memoryview", last: bool = False) -> None:
        """Sends all of `data`, as fast as the host reads it. Pass `last` for the final write: its
        data is then sent with the reply, which saves a system call and the wake-ups it causes."""
        rest = memoryview(data)
        while rest:
            while self._sent == self._granted and not (self.cancelled or self._unwanted):
                self._changed.wait()
            self.check()
            if self._unwanted:
                return
            count = min(len(rest), self._granted - self._sent, wire.MAX_DATA)
            self._sent += count
            self.link.await_room()
            self.send(wire.DATA, wire.MAIN, rest[:count])
            rest = rest[count:]
            if rest or not last:
                self.link.push()

    def receive(self, kind: int, lane: int, payload: bytes) -> None:
        if kind == wire.DATA:
            self._chunks.append(payload)
        elif kind == wire.END:
            self._broken = bool(payload)
            self._ended = True
        elif kind == wire.CREDIT:
            self._granted += int.from_bytes(payload, "big")
        elif kind == wire.UNWANTED:
            self._unwanted = True
        elif kind == wire.CANCEL:
            self.cancelled = True
        self._changed.notify()

    def run(self) -> None:
        try:
            self.check()
            if self.name not in OPERATIONS:
                __import__(self.name.partition(".")[0])
            self.finish(OPERATIONS[self.name](self))
        except Cancelled:
            self.fail(Failure("failed", "the call was abandoned"))
        except Exception as error:
            self.fail(error)
        self.link.push()


class Workers:
    """Threads that are made on demand. A few stay for the next call."""

    def __init__(self) -> None:
        self.lock = _thread.allocate_lock()
        self.waiting: "list[Call]" = []
        self.idle: "list[wire.Notifier]" = []
        self.count = 0

    def submit(self, call: Call) -> None:
        with self.lock:
            if self.idle:
                self.idle.pop().notify()
            elif self.count < MAX_WORKERS:
                try:
                    _thread.start_new_thread(self.work, ())
                    self.count += 1
                except RuntimeError:
                    if not self.count:
                        why = "the target allows no more threads: end some of its processes"
                        raise Failure("failed", why) from None
            self.waiting.append(call)

    def work(self) -> None:
        notifier = wire.Notifier()
        while True:
            with self.lock:
                call = self.waiting.pop(0) if self.waiting else None
                if call is None:
                    if len(self.idle) >= MAX_IDLE_WORKERS:
                        self.count -= 1
                        return
                    self.idle.append(notifier)
            if call is None:
                notifier.wait()
            else:
                call.run()
