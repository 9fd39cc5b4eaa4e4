"""The calling side of a mailbox. It imports only modules that cost nothing to load."""

import os

# How often a waiting caller checks that its files are still there.
CHECK_MILLISECONDS = 500


class SocketConnection:
    """One connection to the host's Unix socket."""

    def __init__(self, run_dir: str) -> None:
        import _socket

        self.socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        path = run_dir + "/rpc.sock"
        if len(os.fsencode(path)) < 100:
            self.socket.connect(path)
            return
        # The path is too long for a socket address, so reach it through a descriptor.
        handle = os.open(run_dir, os.O_RDONLY)
        try:
            self.socket.connect(f"/proc/self/fd/{handle}/rpc.sock")
        finally:
            os.close(handle)

    def call(self, request: bytes) -> bytes:
        self.socket.sendall(len(request).to_bytes(4, "big") + request)
        return self.take(int.from_bytes(self.take(4), "big"))

    def take(self, count: int) -> bytes:
        parts = []
        while count:
            part = self.socket.recv(min(count, 1 << 20))
            if not part:
                raise ConnectionError("errand closed the connection")
            parts.append(part)
            count -= len(part)
        return b"".join(parts)

    def close(self) -> None:
        self.socket.close()


class FileConnection:
    """One name in the mailbox's directory, with the FIFO that wakes its owner."""

    def __init__(self, run_dir: str) -> None:
        import select

        self.name = f"{os.getpid()}-{int.from_bytes(os.urandom(6), 'big')}"
        os.mkfifo(f"{run_dir}/rpc/{self.name}.wake", 0o600)
        # Use a directory descriptor: resolving full paths in a container can dominate a call.
        self.dir = os.open(run_dir + "/rpc", os.O_RDONLY)
        self.wake = os.open(self.name + ".wake", os.O_RDONLY | os.O_NONBLOCK, dir_fd=self.dir)
        # With no writer, the FIFO would read as ended between the relay's visits.
        self.writers = [os.open(self.name + ".wake", os.O_WRONLY, dir_fd=self.dir)]
        self.bell = os.open("bell", os.O_WRONLY, dir_fd=self.dir)
        self.poller = select.poll()
        self.poller.register(self.wake, select.POLLIN)

    def call(self, request: bytes) -> bytes:
        name, here = self.name, self.dir
        fd = os.open(name + ".new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600, dir_fd=here)
        try:
            rest = memoryview(request)
            while rest:
                rest = rest[os.write(fd, rest) :]
        finally:
            os.close(fd)
        os.rename(name + ".new", name + ".req", src_dir_fd=here, dst_dir_fd=here)
        os.write(self.bell, name.encode() + b"\n")
        self.wait()
        try:
            fd = os.open(name + ".res", os.O_RDONLY, dir_fd=here)
        except FileNotFoundError:
            if self.is_removed():
                raise
            return b""
        with open(fd, "rb", 0) as file:
            reply = file.readall()
        os.unlink(name + ".res", dir_fd=here)
        return reply

    def wait(self) -> None:
        """Returns when the relay has answered, or never can."""
        while not self.poller.poll(CHECK_MILLISECONDS):
            if self.writers and self.is_removed():
                # If the relay has the request, it holds the FIFO open. If not, the FIFO now ends.
                os.close(self.writers.pop())
                try:
                    os.read(self.wake, 1)
                except BlockingIOError:
                    continue
                return
        os.read(self.wake, 1)

    def is_removed(self) -> bool:
        try:
            for name in (self.name + ".wake", "bell"):
                os.stat(name, dir_fd=self.dir)
        except FileNotFoundError:
            return True
        return False

    def close(self) -> None:
        for fd in (self.wake, self.bell, self.dir, *self.writers):
            os.close(fd)


class Mailbox:
    """Safe across threads and forks: each call in flight has its own connection.

    A call raises FileNotFoundError if the mailbox's files have been removed.
    """

    def __init__(self, run_dir: str) -> None:
        self.run_dir = run_dir
        self.idle: "dict[int, list[SocketConnection | FileConnection]]" = {}

    def call(self, request: bytes) -> bytes:
        idle = self.idle.setdefault(os.getpid(), [])
        try:
            connection = idle.pop()
        except IndexError:
            by_files = os.path.isdir(self.run_dir + "/rpc")
            connection = (FileConnection if by_files else SocketConnection)(self.run_dir)
        try:
            reply = connection.call(request)
        except BaseException:
            # Its reply may still come, and must not be taken for another call's.
            connection.close()
            raise
        idle.append(connection)
        return reply
