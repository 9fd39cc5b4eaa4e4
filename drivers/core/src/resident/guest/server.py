"""The guest's main loop: it routes the host's frames, and cleans up when the host has gone."""

import os
import time

import codec
import scratch
import wire
from events import Loop
from process import Process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from calls import Workers
    from fork_server import ForkServer

GREETING = b"guest\0"
# Seconds that processes and operations get to end when the guest shuts down.
SHUTDOWN_TIMEOUT = 5.0


class Server:
    def __init__(self, fork_server: "ForkServer", scratch_dir: str, lease: float) -> None:
        self.fork_server = fork_server
        self.scratch_dir = scratch_dir
        self.lease = lease
        self.env: "dict[bytes, bytes]" = {}
        self.workers: "Workers | None" = None
        self.leaving = False
        scratch.end_predecessors(scratch_dir)
        self.stop = scratch.open_stop(scratch_dir)
        os.write(1, GREETING)
        self.loop = Loop()
        self.link = wire.Wire(self.loop, self.receive)
        self.heard = time.monotonic()

    def serve(self) -> None:
        allow_more_descriptors()
        # The fork server never writes, so its socket becomes readable only when it dies.
        for fd in (self.stop, self.fork_server.channel.fd):
            self.loop.watch(fd, self.abandon_host)
        self.check_lease()
        while not (self.leaving or self.link.disconnected):
            self.loop.turn()
            self.link.flush()
        self.shut_down()
        os._exit(0)

    def abandon_host(self) -> None:
        """Stops sending and shuts down, so the host reports whatever was running as lost."""
        self.link.disconnected = True

    def check_lease(self) -> None:
        left = self.heard + self.lease - time.monotonic()
        if left > 0:
            self.loop.after(left, self.check_lease)
        else:
            self.abandon_host()

    def receive(self, number: int, kind: int, lane: int, payload: bytes) -> None:
        self.heard = time.monotonic()
        if kind == wire.OPEN:
            self.open(number, payload)
        elif number:
            stream = self.link.streams.get(number)
            if stream:
                stream.receive(kind, lane, payload)
        elif kind == wire.PING:
            self.link.send(0, wire.PING, 0, b"")
        elif kind == wire.HELLO:
            self.adopt_environment(payload)
        elif kind == wire.BYE:
            self.leaving = True

    def adopt_environment(self, block: bytes) -> None:
        """Uses the environment that the probe saw, since Python or its launcher may alter ours."""
        entries = (entry.partition(b"=") for entry in block.split(b"\0"))
        self.env = {name: value for name, _, value in entries if name}
        for name in set(os.environb) - set(self.env) - {b""}:
            del os.environb[name]
        os.environb.update(self.env)

    def open(self, number: int, payload: bytes) -> None:
        parts, at = [], 0
        while at < len(payload):
            end = at + 4 + int.from_bytes(payload[at : at + 4], "big")
            parts.append(payload[at + 4 : end])
            at = end
        name, args = parts[0].decode(), codec.decode(parts[1])
        if name == "exec":
            Process(self.link, number, self.fork_server, self.scratch_dir).start(
                args, parts[2:], self.env
            )
            return
        if name in ("listen", "accept", "dial"):
            import sockets

            sockets.start(self.link, number, name, args)
            return
        from calls import Call, Workers

        self.workers = self.workers or Workers()
        call = Call(self.link, number, name, args)
        try:
            self.workers.submit(call)
        except wire.Failure as failure:
            call.fail(failure)

    def shut_down(self) -> None:
        for fd in (self.stop, self.fork_server.channel.fd, self.link.input):
            self.loop.forget(fd)
        for stream in list(self.link.streams.values()):
            for lane in (wire.MAIN, wire.ERRORS):
                stream.receive(wire.UNWANTED, lane, b"")
            stream.receive(wire.CANCEL, wire.MAIN, b"")
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT
        while self.link.streams and time.monotonic() < deadline:
            # Workers end without waking the loop.
            self.loop.after(0.01, self.link.flush)
            self.loop.turn()
        self.link.flush()
        scratch.remove_if_settled(self.scratch_dir)


def allow_more_descriptors() -> None:
    """Raises the guest's descriptor limit. Supervisors keep the fork server's lower one."""
    try:
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    except (ImportError, OSError, ValueError):
        return
