"""A TCP proxy on loopback that stands for a distant network of unlimited bandwidth."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator


def background(work: Callable[[], None]) -> None:
    def until_closed() -> None:
        with contextlib.suppress(OSError):
            work()

    threading.Thread(target=until_closed, daemon=True).start()


def carry(source: socket.socket, sink: socket.socket, delay: float) -> None:
    in_flight: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def take() -> None:
        try:
            while piece := source.recv(1 << 18):
                in_flight.put((time.monotonic() + delay, piece))
        finally:
            in_flight.put((time.monotonic() + delay, b""))

    def deliver() -> None:
        while True:
            due, piece = in_flight.get()
            time.sleep(max(due - time.monotonic(), 0))
            if not piece:
                return sink.shutdown(socket.SHUT_WR)
            sink.sendall(piece)

    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    background(take)
    background(deliver)


@contextlib.contextmanager
def delayed(port: int, round_trip: float) -> Iterator[int]:
    """Gives a port that leads to `port`, with `round_trip` seconds added."""

    def accept() -> None:
        while True:
            near, _ = listener.accept()
            far = socket.create_connection(("127.0.0.1", port))
            carry(near, far, round_trip / 2)
            carry(far, near, round_trip / 2)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        background(accept)
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)
