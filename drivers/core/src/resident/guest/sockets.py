"""TCP on the target's loopback. Each connection is one stream, which the host opens."""

import errno
import os
import socket

import wire
from lanes import Input, Output

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

BACKLOG = 1024
# Servers that bind `localhost` may take either.
LOOPBACKS = ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"))


def start(link: wire.Wire, number: int, name: str, argument: "Any") -> None:
    if name == "listen":
        Listener(link, number).listen(argument)
        return
    connection = Connection(link, number)
    if name == "dial":
        connection.dial(argument)
    elif isinstance(link.streams.get(argument), Listener):
        listener: "Any" = link.streams[argument]
        listener.expect(connection)
    else:
        connection.fail(wire.Failure("failed", "the listener is closed"))


class Listener(wire.Stream):
    """It accepts only for streams that the host has opened, so the host bounds their number."""

    def listen(self, wanted_port: int) -> None:
        self.waiting: "list[Connection]" = []
        try:
            self.socket = socket.socket()
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                self.socket.bind(("127.0.0.1", wanted_port))
            except OSError:
                self.socket.bind(("127.0.0.1", 0))
            self.socket.listen(BACKLOG)
        except OSError as error:
            self.fail(error)
            return
        self.socket.setblocking(False)
        self.send(wire.STARTED, wire.MAIN, self.socket.getsockname()[1].to_bytes(4, "big"))

    def expect(self, connection: "Connection") -> None:
        self.waiting.append(connection)
        self.accept()

    def accept(self) -> None:
        self.waiting = [it for it in self.waiting if it.number in self.link.streams]
        if self.socket.fileno() < 0:
            return
        try:
            while self.waiting:
                self.waiting[0].adopt(self.socket.accept()[0])
                del self.waiting[0]
        except BlockingIOError:
            self.link.loop.watch(self.socket.fileno(), self.accept)
            return
        except OSError:
            # No descriptor is free.
            self.link.loop.after(0.1, self.accept)
        self.link.loop.forget(self.socket.fileno())

    def receive(self, kind: int, lane: int, payload: bytes) -> None:
        if kind == wire.CANCEL:
            self.link.loop.forget(self.socket.fileno())
            self.socket.close()
            self.finish(None)


class Sending(Input):
    """A duplicate of the socket, since the loop watches a descriptor in one direction."""

    def __init__(self, stream: wire.Stream, peer: socket.socket) -> None:
        super().__init__(stream, os.dup(peer.fileno()), terminal=False)
        self.peer = peer

    def close(self) -> None:
        if self.fd >= 0 and self.ended:
            # The host waits for this, to know that all has been written.
            self.stream.send(wire.UNWANTED)
            try:
                self.peer.shutdown(socket.SHUT_WR)
            except OSError:
                pass
        super().close()


class Connection(wire.Stream):
    def __init__(self, link: wire.Wire, number: int) -> None:
        super().__init__(link, number)
        self.peer: "socket.socket | None" = None
        self.input: "Sending | None" = None
        self.output: "Output | None" = None

    def dial(self, port: int, attempt: int = 0) -> None:
        def settle(code: int) -> None:
            try:
                if code:
                    raise OSError(code, os.strerror(code))
                self.adopt(peer)
            except OSError as error:
                self.close()
                if code and attempt + 1 < len(LOOPBACKS):
                    self.dial(port, attempt + 1)
                elif code:
                    self.fail(wire.Failure("not_found", f"nothing listens on port {port}"))
                else:
                    self.fail(error)

        def connected() -> None:
            self.link.loop.forget(peer.fileno())
            settle(peer.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))

        family, address = LOOPBACKS[attempt]
        try:
            self.peer = peer = socket.socket(family)
        except OSError as error:
            settle(error.errno or errno.EIO)
            return
        peer.setblocking(False)
        code = peer.connect_ex((address, port))
        if code == errno.EINPROGRESS:
            self.link.loop.watch(peer.fileno(), connected, writing=True)
        else:
            settle(code)

    def adopt(self, peer: socket.socket) -> None:
        self.peer = peer
        try:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.input = Sending(self, peer)
            self.output = Output(self, wire.MAIN, os.dup(peer.fileno()), lambda: None)
        except OSError:
            if self.input:
                os.close(self.input.fd)
            self.input = None
            self.close()
            raise
        self.send(wire.STARTED, wire.MAIN, bytes(4))

    def receive(self, kind: int, lane: int, payload: bytes) -> None:
        if kind == wire.CANCEL:
            self.finish(None)
            self.close()
        elif kind in (wire.DATA, wire.END):
            if self.input:
                self.input.receive(kind, payload)
        elif self.output:
            self.output.receive(kind, payload)

    def close(self) -> None:
        for lane in (self.input, self.output):
            if lane:
                lane.close()
        if self.peer:
            self.link.loop.forget(self.peer.fileno())
            self.peer.close()
        self.peer = None
