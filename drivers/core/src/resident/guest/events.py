"""The event loop: callbacks on descriptors and on timers, in the main thread."""

import select
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    Callback = Callable[[], None]


class Loop:
    """Each descriptor is watched in one direction. Callbacks must tolerate spurious wake-ups."""

    def __init__(self) -> None:
        self.watched: "dict[int, tuple[bool, Callback]]" = {}
        self.timers: "list[tuple[float, Callback]]" = []
        # macOS cannot poll a terminal.
        self.poller = None if sys.platform == "darwin" else select.poll()

    def watch(self, fd: int, callback: "Callback", writing: bool = False) -> None:
        if self.poller and fd not in self.watched:
            self.poller.register(fd, select.POLLOUT if writing else select.POLLIN)
        self.watched[fd] = (writing, callback)

    def forget(self, fd: int) -> None:
        if self.watched.pop(fd, None) and self.poller:
            self.poller.unregister(fd)

    def after(self, seconds: float, callback: "Callback") -> None:
        self.timers.append((time.monotonic() + seconds, callback))
        self.timers.sort(key=lambda timer: timer[0])

    def turn(self) -> None:
        wait = min(max(self.timers[0][0] - time.monotonic(), 0), 3600) if self.timers else 3600
        for fd in self.ready(wait):
            if fd in self.watched:
                self.watched[fd][1]()
        while self.timers and self.timers[0][0] <= time.monotonic():
            self.timers.pop(0)[1]()

    def ready(self, wait: float) -> "list[int]":
        if self.poller:
            return [fd for fd, _ in self.poller.poll(wait * 1000)]
        readers = [fd for fd, (writing, _) in self.watched.items() if not writing]
        writers = [fd for fd, (writing, _) in self.watched.items() if writing]
        readable, writable, _ = select.select(readers, writers, [], wait)
        return readable + writable
