"""One request: its input, its output, its cancellation and its reply."""

import inspect
import time
from collections.abc import Callable

from ._inbox import Inbox
from ._link import Frame, Kind, Link, encode
from ._types import exception

PIECE = 256 << 10
# How many pieces may be on their way, and how many one MORE stands for.
WINDOW, BATCH = 8, 4
# The seconds that a cancelled request gets to confirm its end, and between looks at `stop_when`.
STOP_WAIT, POLL = 10, 0.05

OnOutput = Callable[[str, bytes], object]


class Exchange:
    def __init__(self, link: Link, blocking: bool) -> None:
        self.link = link
        self.id = next(link.ids)
        self.inbox: Inbox[Frame] = Inbox(blocking)
        self.last: Frame | None = None

    def receive(self, frame: Frame) -> None:
        if frame.kind in (Kind.REPLY, Kind.FAILURE):
            self.last = frame
            self.inbox.close()
        else:
            self.inbox.put(frame)

    async def run(
        self,
        request: object,
        data: bytes = b"",
        input: memoryview | None = None,
        on_output: OnOutput | None = None,
        stop_when: Callable[[], object] | None = None,
    ) -> Frame:
        """Returns the reply, or raises the failure. An interrupt stops the work too."""
        text = encode(request)
        try:
            self.link.request(self.receive, self.id, text, data)
            await self.pump_streams(input, on_output, stop_when)
        except GeneratorExit:
            self.link.send(Kind.CANCEL, self.id)
            raise
        except BaseException:
            if self.id in self.link.receivers:
                await self.stop()
            raise
        return self.outcome()

    async def begin(self, request: object) -> Frame:
        """Starts a request that lasts, and returns its first event."""
        self.link.request(self.receive, self.id, encode(request), b"")
        try:
            return await self.inbox.get() or self.outcome()
        except BaseException:
            self.link.send(Kind.CANCEL, self.id)
            raise

    def outcome(self) -> Frame:
        assert self.last
        if self.last.kind == Kind.FAILURE:
            raise exception(**self.last.json)
        return self.last

    async def stop(self, wait: float | None = STOP_WAIT) -> None:
        self.link.send(Kind.CANCEL, self.id)
        deadline = wait and time.monotonic() + wait
        while await self.inbox.get(deadline and deadline - time.monotonic()):
            pass

    async def pump_streams(
        self,
        input: memoryview | None,
        on_output: OnOutput | None,
        stop_when: Callable[[], object] | None,
    ) -> None:
        room, taken = WINDOW, 0
        while True:
            while input is not None and room:
                self.link.send(Kind.DATA, self.id, data=bytes(input[:PIECE]))
                input, room = input[PIECE:] if input else None, room - 1
            if stop_when and stop_when():
                self.link.send(Kind.CANCEL, self.id)
                stop_when = None
            frame = await self.inbox.get(POLL if stop_when else None)
            if frame is None:
                if self.inbox.closed and not self.inbox.items:
                    return
            elif frame.kind == Kind.MORE:
                room += BATCH
            elif on_output:
                taking = on_output("stdout" if frame.kind == Kind.DATA else "stderr", frame.data)
                if inspect.isawaitable(taking):
                    await taking
                if (taken := taken + 1) % BATCH == 0:
                    self.link.send(Kind.MORE, self.id)
