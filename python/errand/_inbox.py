"""A queue that the reader thread fills, and that a coroutine or a plain thread waits on.

All the logic of a session is written once, as coroutines. `run_blocking` drives one on the calling
thread, where each wait blocks and so nothing ever suspends.
"""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    try:
        work.send(None)
    except StopIteration as end:
        value: T = end.value
        return value
    work.close()
    raise RuntimeError("a blocking session tried to await: give it plain functions")


class Inbox(Generic[T]):
    """With `most`, the oldest items are dropped. After `close`, an empty inbox gives None."""

    def __init__(self, blocking: bool, most: int | None = None) -> None:
        self.blocking = blocking
        self.items: deque[T] = deque(maxlen=most)
        self.closed = False
        self.waiters: list[Callable[[], object]] = []

    def put(self, item: T) -> None:
        self.items.append(item)
        self.wake()

    def close(self) -> None:
        self.closed = True
        self.wake()

    def wake(self) -> None:
        for waiter in self.waiters[:]:
            try:
                waiter()
            except RuntimeError:  # A lock may have been released already, and a loop closed.
                continue

    async def get(self, timeout: float | None = None) -> T | None:
        """The next item, or None at the timeout or the end."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            was_closed = self.closed
            if self.items:
                # Another thread may have been quicker.
                with contextlib.suppress(IndexError):
                    return self.items.popleft()
            left = None if deadline is None else deadline - time.monotonic()
            if was_closed or (left is not None and left <= 0):
                return None
            await self.wait(left)

    async def wait(self, timeout: float | None) -> None:
        waiter: Callable[[], object]
        if self.blocking:
            lock = threading.Lock()
            lock.acquire()
            waiter = lock.release
        else:
            loop, event = asyncio.get_running_loop(), asyncio.Event()
            timer = None if timeout is None else loop.call_later(timeout, event.set)

            def waiter() -> None:
                loop.call_soon_threadsafe(event.set)

        self.waiters.append(waiter)
        try:
            if self.items or self.closed:
                return
            if self.blocking:
                lock.acquire(timeout=-1 if timeout is None else timeout)
            else:
                await event.wait()
        finally:
            self.waiters.remove(waiter)
            if not self.blocking and timer:
                timer.cancel()
