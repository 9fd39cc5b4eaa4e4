"""The lanes of a process: its pipes and its mailbox, each under the host's flow control."""

import os

import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    from relay import Relay

# The most that a pipe can hold, unless root has raised the system's limit.
MAX_PIPE = 1 << 20


class Outgoing:
    """Bytes for the host, held until there is credit for them."""

    def __init__(self, stream: wire.Stream, lane: int, window: int = wire.PROCESS_WINDOW) -> None:
        self.stream = stream
        self.lane = lane
        self.credit = window
        self.held = bytearray()
        self.unwanted = False

    def put(self, data: bytes) -> None:
        self.held += data
        if self.unwanted:
            self.held.clear()
        while self.held and self.credit:
            piece = bytes(self.held[: min(self.credit, wire.MAX_DATA)])
            del self.held[: len(piece)]
            self.credit -= len(piece)
            self.stream.send(wire.DATA, self.lane, piece)

    def receive(self, kind: int, payload: bytes) -> None:
        if kind == wire.CREDIT:
            self.credit += int.from_bytes(payload, "big")
        elif kind == wire.UNWANTED:
            self.unwanted = True
        self.put(b"")


class Output(Outgoing):
    """A pipe or a terminal that the process writes to."""

    def __init__(self, stream: wire.Stream, lane: int, fd: int, done: "Callable[[], None]") -> None:
        super().__init__(stream, lane)
        self.fd = fd
        self.done = done
        self.ended = False
        os.set_blocking(fd, False)
        stream.link.loop.watch(fd, self.readable)

    def readable(self) -> None:
        self.take(wire.MAX_DATA)
        self.settle()

    def receive(self, kind: int, payload: bytes) -> None:
        super().receive(kind, payload)
        self.settle()

    def take(self, limit: int) -> int:
        try:
            data = os.read(self.fd, limit)
        except BlockingIOError:
            return 0
        except OSError:
            # A terminal reports its end as EIO.
            data = b""
        if data:
            self.put(data)
        else:
            self.close()
        return len(data)

    def release(self, adopt: "Callable[[int], None]") -> None:
        """Reads what is buffered. If a descendant still has the pipe open, `adopt` gets it."""
        room = MAX_PIPE
        while self.fd >= 0 and room > 0:
            room -= self.take(min(room, wire.MAX_DATA)) or room
        if self.fd >= 0:
            adopt(self.fd)
            self.close()
        self.settle()

    def close(self) -> None:
        if self.fd >= 0:
            self.stream.link.loop.forget(self.fd)
            os.close(self.fd)
            self.fd = -1

    def settle(self) -> None:
        if self.fd >= 0:
            if self.held:
                self.stream.link.loop.forget(self.fd)
            else:
                self.stream.link.loop.watch(self.fd, self.readable)
        elif not self.held and not self.ended:
            self.ended = True
            self.stream.send(wire.END, self.lane)
            self.done()


class Input:
    """A pipe or a terminal that the process reads."""

    def __init__(self, stream: wire.Stream, fd: int, terminal: bool) -> None:
        self.stream = stream
        self.fd = fd
        self.terminal = terminal
        self.held = bytearray()
        self.ended = False
        self.owed = 0
        os.set_blocking(fd, False)

    def receive(self, kind: int, payload: bytes) -> None:
        if self.fd < 0:
            return
        if kind == wire.DATA:
            self.held += payload
        else:
            self.ended = True
            if self.terminal:
                self.held += b"\x04"
        self.write()

    def write(self) -> None:
        try:
            count = os.write(self.fd, self.held) if self.held else 0
        except BlockingIOError:
            count = 0
        except OSError:
            self.close()
            return
        del self.held[:count]
        self.owed += count
        if self.owed >= wire.PROCESS_WINDOW // 4 and not self.ended:
            self.stream.grant(wire.MAIN, self.owed)
            self.owed = 0
        if self.held:
            self.stream.link.loop.watch(self.fd, self.write, writing=True)
        elif self.ended:
            self.close()
        else:
            self.stream.link.loop.forget(self.fd)

    def close(self) -> None:
        if self.fd >= 0:
            self.stream.link.loop.forget(self.fd)
            os.close(self.fd)
            self.fd = -1
            if not self.ended:
                self.stream.send(wire.UNWANTED)


class Mail(Outgoing):
    """Carries letters to the host and replies back, each as a ticket, a length and the bytes."""

    def __init__(self, stream: wire.Stream, relay: "Relay") -> None:
        super().__init__(stream, wire.MAIL)
        self.relay = relay
        self.replies = bytearray()
        self.owed = 0
        self.forward()

    def on_bell(self) -> None:
        self.relay.listen()
        self.forward()

    def forward(self) -> None:
        while not self.held:
            letter = self.relay.take()
            if letter is None:
                break
            ticket, request = letter
            self.put((ticket << 32 | len(request)).to_bytes(8, "big") + request)
        if self.relay.is_listening():
            self.stream.link.loop.watch(self.relay.bell, self.on_bell)
        else:
            self.stream.link.loop.forget(self.relay.bell)

    def receive(self, kind: int, payload: bytes) -> None:
        if kind == wire.DATA:
            self.deliver(payload)
        else:
            super().receive(kind, payload)
        self.forward()

    def deliver(self, data: bytes) -> None:
        replies = self.replies
        replies += data
        while len(replies) >= 8:
            end = 8 + int.from_bytes(replies[4:8], "big")
            if len(replies) < end:
                break
            self.relay.answer(int.from_bytes(replies[:4], "big"), bytes(replies[8:end]))
            del replies[:end]
        self.owed += len(data)
        if self.owed >= wire.PROCESS_WINDOW // 4:
            self.stream.grant(wire.MAIL, self.owed)
            self.owed = 0

    def close(self) -> None:
        self.stream.link.loop.forget(self.relay.bell)
        self.relay.close()
