"""A program that runs on the backend while its caller talks to it."""

import signal
import threading
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Literal, TypeVar

from ._exchange import BATCH, PIECE, WINDOW, Exchange
from ._inbox import Inbox
from ._link import Frame, Kind, Link
from ._types import ExecTimeout

if TYPE_CHECKING:
    from ._session import AsyncSession

Self = TypeVar("Self", bound="AsyncProcess")
Stream = Literal["stdout", "stderr"]

# While this many bytes of output are unread, the program waits, as it would on a full pipe.
MAX_UNREAD = 16 << 20
# The numbers of these are the same on every system.
PORTABLE = (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)


class Streams(Exchange):
    """Sorts a program's frames as they come, so that its streams can be used independently."""

    def __init__(self, link: Link, blocking: bool) -> None:
        super().__init__(link, blocking)
        self.output: Inbox[tuple[Stream, bytes]] = Inbox(blocking)
        # It has an item for each piece of input that may be sent.
        self.room: Inbox[bool] = Inbox(blocking)
        self.room.items.extend([True] * WINDOW)
        self.lock = threading.RLock()
        self.unread = self.unanswered = 0

    def receive(self, frame: Frame) -> None:
        if frame.kind in (Kind.DATA, Kind.ERRORS):
            self.count(len(frame.data), 1)
            self.output.put(("stdout" if frame.kind == Kind.DATA else "stderr", frame.data))
        elif frame.kind == Kind.MORE:
            self.room.items.extend([True] * BATCH)
            self.room.wake()
        else:
            super().receive(frame)
            if self.last:
                self.output.close()
                self.room.close()

    def count(self, size: int, pieces: int = 0) -> None:
        """Asks errand for more output, unless too much is unread."""
        with self.lock:
            self.unread += size
            self.unanswered += pieces
            while self.unanswered >= BATCH and self.unread < MAX_UNREAD:
                self.unanswered -= BATCH
                self.link.send(Kind.MORE, self.id)


class AsyncProcess:
    """What `spawn` gives. If it still runs, leaving its `with` block ends its whole tree.

    Attributes:
        pid: Its id on the backend.
    """

    def __init__(
        self, _session: "AsyncSession", _streams: Streams, pid: int, _user: str | None
    ) -> None:
        self._session, self._streams, self._user = _session, _streams, _user
        self._takes_input = True
        self.pid = pid

    async def __aenter__(self: Self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def __aiter__(self) -> AsyncIterator[tuple[Stream, bytes]]:
        while piece := await self.receive():
            yield piece

    @property
    def exit_code(self) -> int | None:
        """Its code, or minus the number of the signal that killed it. None until that is known."""
        last = self._streams.last
        return int(last.json["exit_code"]) if last and last.kind == Kind.REPLY else None

    async def write(self, data: bytes | str) -> None:
        """Sends it input, and waits while it does not read. After its end, BrokenPipeError."""
        view = memoryview(data.encode() if isinstance(data, str) else data).cast("B")
        for start in range(0, len(view), PIECE):
            await self._send(bytes(view[start : start + PIECE]))

    async def close_stdin(self) -> None:
        """Ends its input. On a terminal, this types the key for that."""
        if self._takes_input and not self._streams.last:
            await self._send(b"")
        self._takes_input = False

    async def _send(self, piece: bytes) -> None:
        streams = self._streams
        if self._takes_input and await streams.room.get() and not streams.last:
            streams.link.send(Kind.DATA, streams.id, data=piece)
        elif piece:
            raise BrokenPipeError("the program has ended, or its input is closed")

    async def receive(self, timeout: float | None = None) -> tuple[Stream, bytes] | None:
        """The next piece of output and the name of its stream, or None after the last. Iterating
        gives the same. With nothing in `timeout` seconds it raises TimeoutError, and the program
        goes on."""
        output = self._streams.output
        if piece := await output.get(timeout):
            self._streams.count(-len(piece[1]))
        elif not output.closed:
            raise TimeoutError(f"the program printed nothing in {timeout} s")
        elif output.items:
            return await self.receive()
        return piece

    async def wait(self, timeout: float | None = None) -> int:
        """Waits for its end, and gives its `exit_code`. Its output can still be read then, but a
        program that prints over 16 MiB ends only if that is read. After `timeout` seconds it raises
        TimeoutError, and the program goes on."""
        await self._streams.inbox.get(timeout)
        if not self._streams.last:
            raise TimeoutError(f"the program still runs after {timeout} s")
        end = self._streams.outcome().json
        if end["timed_out"]:
            raise ExecTimeout("the program was ended at its timeout")
        return int(end["exit_code"])

    async def send_signal(self, number: int) -> None:
        """Sends a signal, such as `signal.SIGINT`, to its process group, unless it has ended."""
        if number in PORTABLE:
            await self._order({"signal": int(number)})
        elif not self._streams.last:
            name = signal.Signals(number).name.removeprefix("SIG")
            command = f"kill -s {name} -- -{self.pid} || kill -s {name} -{self.pid}"
            await self._session.exec(["sh", "-c", command], "/", user=self._user)

    async def resize(self, rows: int, columns: int) -> None:
        """Changes the size of its terminal."""
        await self._order({"resize": [rows, columns]})

    async def kill(self) -> None:
        """Begins to end it and all that it has started: TERM, and KILL after a second."""
        await self._order({"kill": {}})

    async def close(self) -> None:
        """Ends it unless it has ended, and waits for that. Output that is yet to come is lost."""
        if not self._streams.last and not self._streams.link.why_gone:
            await self._streams.stop()

    async def _order(self, order: object) -> None:
        if not self._streams.last:
            await self._session._request({"control": [self._streams.id, order]})
