"""The calling side of a mailbox. It imports only modules that cost nothing to load."""

import os


class SocketLine:
    """One connection to the host's Unix socket."""

    def __init__(self, run_dir: str) -> None:
        import _socket

        self.socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        path = run_dir + "/rpc.sock"
        if len(os.fsencode(path)) < 100:
            self.socket.connect(path)
            return
        # A socket's address is short, and a temp dir's path need not be.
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


class FileLine:
    """One name in the mailbox's directory, with the FIFO that wakes its owner."""

    def __init__(self, run_dir: str) -> None:
        self.name = f"{os.getpid()}-{int.from_bytes(os.urandom(6), 'big')}"
        os.mkfifo(f"{run_dir}/rpc/{self.name}.wake", 0o600)
        # A walk from a container's root can cost more than the rest of a call.
        self.dir = os.open(run_dir + "/rpc", os.O_RDONLY)
        self.wake = os.open(self.name + ".wake", os.O_RDWR, dir_fd=self.dir)
        self.bell = os.open("bell", os.O_WRONLY, dir_fd=self.dir)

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
        os.read(self.wake, 1)
        with open(os.open(name + ".res", os.O_RDONLY, dir_fd=here), "rb", 0) as file:
            reply = file.readall()
        os.unlink(name + ".res", dir_fd=here)
        return reply

    def close(self) -> None:
        for fd in (self.wake, self.bell, self.dir):
            os.close(fd)


class Mailbox:
    """Safe across threads and forks: each call in flight has a line of its own."""

    def __init__(self, run_dir: str) -> None:
        self.run_dir = run_dir
        self.idle: "dict[int, list[SocketLine | FileLine]]" = {}

    def call(self, request: bytes) -> bytes:
        idle = self.idle.setdefault(os.getpid(), [])
        try:
            line = idle.pop()
        except IndexError:
            by_files = os.path.isdir(self.run_dir + "/rpc")
            line = FileLine(self.run_dir) if by_files else SocketLine(self.run_dir)
        try:
            reply = line.call(request)
        except BaseException:
            # Its reply may still come, and must not be taken for another call's.
            line.close()
            raise
        idle.append(line)
        return reply
