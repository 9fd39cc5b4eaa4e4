"""The serving side of a mailbox's files. The process that shares the directory is not trusted."""

import os
import stat

MAX_REQUEST = 16 << 20
MAX_IN_FLIGHT = 64
MAX_NAME = 64


class Relay:
    """Makes `rpc/` in a run directory, and turns its files into letters. No method blocks.

    While `is_listening()`, call `listen()` when `bell` is readable. After that, and after each
    `answer()`, call `take()` until it gives nothing.
    """

    def __init__(self, run_dir: str) -> None:
        os.mkdir(run_dir + "/rpc", 0o700)
        # Every name is looked up from this handle, so swapping the directory redirects nothing.
        self.dir = os.open(run_dir + "/rpc", os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            os.mkfifo(run_dir + "/rpc/bell", 0o600)
            self.bell = self._open("bell", os.O_RDWR, stat.S_IFIFO)
        except OSError:
            os.close(self.dir)
            raise
        self._partial = b""
        self._announced: "list[str]" = []
        self._in_flight: "dict[int, tuple[str, int | None]]" = {}
        self._ticket = 0

    def is_listening(self) -> bool:
        """Whether to read more names from `bell`. Until then, they wait in the FIFO."""
        return not self._announced

    def listen(self) -> None:
        try:
            *lines, partial = (self._partial + os.read(self.bell, 4096)).split(b"\n")
        except BlockingIOError:
            return
        self._partial = partial[: MAX_NAME + 1]
        for line in lines:
            if 0 < len(line) <= MAX_NAME and not line.strip(b"0123456789-"):
                self._announced.append(line.decode())

    def take(self) -> "tuple[int, bytes] | None":
        """The next request and its ticket, unless too many await their answers."""
        while self._announced and len(self._in_flight) < MAX_IN_FLIGHT:
            name = self._announced.pop(0)
            try:
                request = self._collect(name + ".req")
            except FileNotFoundError:
                continue
            except OSError:
                self._publish(name, self._open_wake(name), b"")
                continue
            self._ticket = (self._ticket + 1) % (1 << 32)
            # Open the FIFO now, since the call itself may remove it.
            self._in_flight[self._ticket] = name, self._open_wake(name)
            return self._ticket, request
        return None

    def answer(self, ticket: int, reply: bytes) -> None:
        if ticket in self._in_flight:
            self._publish(*self._in_flight.pop(ticket), reply)

    def close(self) -> None:
        for _, wake in self._in_flight.values():
            if wake is not None:
                os.close(wake)
        self._in_flight.clear()
        os.close(self.bell)
        os.close(self.dir)

    def _open(self, name: str, flags: int, kind: int) -> int:
        # Check the type first, since opening a device can have side effects.
        if stat.S_IFMT(os.lstat(name, dir_fd=self.dir).st_mode) == kind:
            fd = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=self.dir)
            if stat.S_IFMT(os.fstat(fd).st_mode) == kind:
                return fd
            os.close(fd)
        raise OSError(f"{name} is the wrong kind of file")

    def _open_wake(self, name: str) -> "int | None":
        try:
            return self._open(name + ".wake", os.O_WRONLY, stat.S_IFIFO)
        except OSError:
            return None

    def _remove(self, name: str) -> None:
        try:
            os.unlink(name, dir_fd=self.dir)
        except OSError:
            return

    def _collect(self, name: str) -> bytes:
        try:
            with open(self._open(name, os.O_RDONLY, stat.S_IFREG), "rb", 4096) as file:
                size = os.fstat(file.fileno()).st_size
                if size > MAX_REQUEST:
                    raise OSError(f"{name} is too large")
                return file.read(size)
        finally:
            self._remove(name)

    def _publish(self, name: str, wake: "int | None", reply: bytes) -> None:
        # On a full disk the empty reply may still fit, and the caller is woken in any case.
        if not self._place(name, reply):
            self._place(name, b"")
        if wake is None:
            # Descriptors may have run out when the request was taken.
            wake = self._open_wake(name)
        if wake is None:
            return
        try:
            os.write(wake, b"!")
        except OSError:
            return
        finally:
            os.close(wake)

    def _place(self, name: str, reply: bytes) -> bool:
        draft = name + ".tmp"
        try:
            fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self.dir)
            try:
                rest = memoryview(reply)
                while rest:
                    rest = rest[os.write(fd, rest) :]
            finally:
                os.close(fd)
            os.rename(draft, name + ".res", src_dir_fd=self.dir, dst_dir_fd=self.dir)
        except OSError:
            self._remove(draft)
            return False
        return True
