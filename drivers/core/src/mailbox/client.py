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
        name = f"{os.getpid()}-{int.from_bytes(os.urandom(6), 'big')}"
        self.ring = name.encode() + b"\n"
        self.stem = f"{run_dir}/rpc/{name}"
        os.mkfifo(self.stem + ".wake", 0o600)
        self.wake = os.open(self.stem + ".wake", os.O_RDWR)
        self.bell = os.open(run_dir + "/rpc/bell", os.O_WRONLY)

    def call(self, request: bytes) -> bytes:
        with open(self.stem + ".new", "wb") as file:
            file.write(request)
        os.rename(self.stem + ".new", self.stem + ".req")
        os.write(self.bell, self.ring)
        os.read(self.wake, 1)
        with open(self.stem + ".res", "rb", 0) as file:
            reply = file.readall()
        os.unlink(self.stem + ".res")
        return reply

    def close(self) -> None:
        os.close(self.wake)
        os.close(self.bell)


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
