"""The process that forks supervisors. It has no threads, so its forks are safe."""

import _socket
import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any, Sequence
else:
    import _signal as signal

MAX_FDS = 5
FD_SIZE = 4


class Channel:
    """A socket between two of the guest's processes. It carries values and descriptors."""

    def __init__(self, socket: _socket.socket) -> None:
        self.socket = socket
        self.fd = socket.fileno()

    @staticmethod
    def pair() -> "tuple[Channel, Channel]":
        near, far = _socket.socketpair()
        return Channel(near), Channel(far)

    def send(self, message: "Any", fds: "Sequence[int]" = ()) -> None:
        body = marshal.dumps(message)
        data = len(body).to_bytes(4, "big") + body
        rights = b"".join(fd.to_bytes(FD_SIZE, sys.byteorder) for fd in fds)
        extra = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)] if fds else []
        sent = self.socket.sendmsg([data], extra)
        if sent < len(data):
            self.socket.sendall(data[sent:])

    def receive(self, flags: int = 0) -> "tuple[Any, list[int]]":
        """The next message, or None if the other end has gone."""
        try:
            head, extra, _, _ = self.socket.recvmsg(4, _socket.CMSG_SPACE(MAX_FDS * FD_SIZE), flags)
            fds = [fd for _, _, rights in extra for fd in memoryview(rights).cast("i")]
            for fd in fds:
                os.set_inheritable(fd, False)
            if not head:
                return None, []
            length = int.from_bytes(head + self.take(4 - len(head)), "big")
            return marshal.loads(self.take(length)), fds
        except ConnectionError:
            return None, []

    def poll(self) -> "Any":
        """Like `receive`, but raises `BlockingIOError` if no message has begun."""
        return self.receive(_socket.MSG_DONTWAIT)[0]

    def take(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            part = self.socket.recv(count - len(data), _socket.MSG_WAITALL)
            if not part:
                raise ConnectionError
            data += part
        return data

    def close(self) -> None:
        self.socket.close()


class ForkServer:
    """The guest's handle on the fork server and on the pool of idle supervisors."""

    MAX_IDLE = 4

    def __init__(self) -> None:
        os.chdir("/")
        os.closerange(3, 256)
        survive_signals()
        self.idle: "list[Channel]" = []
        self.channel, far = Channel.pair()
        if os.fork() == 0:
            try:
                self.channel.close()
                serve(far)
            finally:
                os._exit(0)
        far.close()
        self.idle.append(self.fork_supervisor())

    def fork_supervisor(self) -> Channel:
        near, far = Channel.pair()
        self.channel.send("supervisor", [far.fd])
        far.close()
        return near

    def assign(self, job: object, fds: "Sequence[int]") -> Channel:
        """Gives a job to a supervisor."""
        while True:
            fresh = not self.idle
            supervisor = self.fork_supervisor() if fresh else self.idle.pop()
            try:
                supervisor.send(job, fds)
                return supervisor
            except OSError:
                # If it could not be forked, its channel says so.
                if fresh:
                    return supervisor
                supervisor.close()

    def take_back(self, supervisor: Channel, reusable: bool) -> None:
        if reusable and len(self.idle) < self.MAX_IDLE:
            self.idle.append(supervisor)
        else:
            supervisor.close()

    def discard_output(self, fd: int) -> None:
        """Keeps a pipe drained for as long as anyone writes to it, even after the guest ends."""
        try:
            self.channel.send("drain", [fd])
        except OSError:
            return


def survive_signals() -> None:
    """Survives a command's `pkill python`. Uses handlers, since children would inherit SIG_IGN."""
    for number in range(1, 32):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    for name in ("HUP", "INT", "TERM", "PIPE", "XFSZ"):
        signal.signal(getattr(signal, "SIG" + name), lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    rename("errand-guest")


def rename(name: str) -> None:
    try:
        with open("/proc/self/comm", "wb", 0) as comm:
            comm.write(name.encode())
    except OSError:
        return


def serve(channel: Channel) -> None:
    os.setsid()
    rename("errand-keeper")
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(null, fd)
    # Reserve 8 and 9 for the side channel, so that no other descriptor gets those numbers.
    for fd in (8, 9):
        os.dup2(null, fd, inheritable=False)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    from supervisor import Supervisor

    while True:
        task, fds = channel.receive()
        if task is None:
            return
        for fd in fds:
            try:
                if os.fork() == 0:
                    try:
                        channel.close()
                        if task == "supervisor":
                            Supervisor(Channel(_socket.socket(_socket.AF_UNIX, fileno=fd))).serve()
                        else:
                            drain(fd)
                    finally:
                        os._exit(0)
            except OSError:
                if task == "supervisor":
                    report_unforked(fd)
            os.close(fd)


def report_unforked(fd: int) -> None:
    channel = Channel(_socket.socket(_socket.AF_UNIX, fileno=fd))
    try:
        channel.send(("unforked",))
    except OSError:
        return
    finally:
        channel.socket.detach()


def drain(fd: int) -> None:
    os.setsid()
    os.set_blocking(fd, True)
    os.dup2(fd, 0)
    try:
        os.execvpe("cat", ["cat"], {"PATH": os.environ.get("PATH", os.defpath)})
    except OSError:
        while os.read(0, 1 << 16):
            pass
