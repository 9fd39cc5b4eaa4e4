"""The parent of a job that outlives errand. It logs the output, and writes down the end."""

import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import struct
import termios
import time

import _errand_record as record
import process_tree  # noqa: F401 (its file is gone by the time that the supervisor wants it)
import supervisor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PR_SET_NAME = 15
CHUNK = 64 << 10
# How long output is still logged after the exit, if what the job left behind holds the stream.
LAST_OUTPUT = 0.05
# The directory is touched this often, so that another host with the same home leaves it alone.
TOUCH_EVERY = 3600


class Log:
    """What does not fit on the disk is dropped. The gap shows in the names of the segments."""

    def __init__(self) -> None:
        self.fd = record.create("log.0")
        self.start = self.total = 0
        self.has_gap = False

    def add(self, data: bytes) -> None:
        try:
            if self.has_gap or self.total - self.start >= record.SEGMENT:
                self.begin_segment()
            self.has_gap = os.write(self.fd, data) < len(data)
        except OSError:
            self.has_gap = True
        self.total += len(data)

    def begin_segment(self) -> None:
        fd = record.create(f"log.{self.total}")
        is_empty = os.fstat(self.fd).st_size == 0
        os.close(self.fd)
        old = [self.start] if is_empty else record.segments()[:-2]
        self.fd, self.start = fd, self.total
        for start in old:
            os.unlink(f"log.{start}")


class Keeper(supervisor.Reaper):
    def __init__(self, order: "Any") -> None:
        """Starts the job in `order`, whose directory is the working directory."""
        super().__init__()
        if supervisor.PRCTL is not None:
            supervisor.PRCTL(PR_SET_NAME, b"errand-keeper", 0, 0, 0)
        os.close(record.create("end", b" " * record.END_SIZE))
        self.log, self.began = Log(), time.time()
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind("control")
        self.listener.listen(64)
        self.clients: "list[socket.socket]" = []
        self.is_killed = False
        # What has been taken from the FIFO, and not yet by the job. The job does not get the FIFO
        # itself, since opening /dev/stdin would then hang once the input is closed.
        self.typed = b""
        os.mkfifo("input", 0o600)
        self.input = os.open("input", os.O_RDONLY | os.O_NONBLOCK)
        self.input_holder = os.open("input", os.O_WRONLY)
        self.takes_input = True
        self.is_terminal = bool(order["size"])
        if self.is_terminal:
            self.output, theirs = os.openpty()
            fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", *order["size"], 0, 0))
            their_input, self.feed = os.dup(theirs), os.dup(self.output)
        else:
            self.output, theirs = os.pipe()
            their_input, self.feed = os.pipe()
        for fd in (self.output, self.feed):
            os.set_blocking(fd, False)
        self.launch(order, [their_input, theirs, theirs])
        # Descriptors 8 and 9 are the side channel, which the job's shell has inherited.
        for fd in (their_input, theirs, 8, 9):
            os.close(fd)

    def launch(self, order: "Any", fds: "list[int]") -> None:
        here = os.getcwd()
        job = {
            "argv": [word.encode() for word in order["argv"]],
            "env": {name.encode(): value.encode() for name, value in order["env"]},
            "cwd": order["cwd"],
            "terminal": self.is_terminal,
            "expendable": False,
        }
        self.pid = supervisor.launch(job, fds)
        # When a sandbox's memory runs out, the kernel is to kill the job and not its keeper.
        supervisor.swap_oom_score(b"0")
        about = dict(order["about"], format=record.FORMAT, pid=self.pid, started=self.began)
        about.update(identity=record.identity(self.pid), boot=record.boot(), host=os.uname()[1])
        try:
            os.chdir(here)
            os.close(record.create("draft", json.dumps(about).encode()))
            os.rename("draft", "record.json")
        except OSError:
            self.end_tree()
            raise

    def run(self) -> None:
        is_open, touched = True, self.began
        while self.status is None and not self.is_killed:
            reading: "list[Any]" = [self.wakeup_reader, self.listener, *self.clients]
            reading += [self.output] if is_open else []
            reading += [self.input] if self.takes_input and not self.typed else []
            writing = [self.feed] if self.typed else []
            ready, writable, _ = select.select(reading, writing, [], TOUCH_EVERY)
            if self.output in ready:
                is_open = self.take_output()
            if writable:
                self.pass_input()
            # Nothing that goes wrong with the input or a client may end the keeper.
            for source in ready:
                with contextlib.suppress(OSError):
                    self.attend(source)
            if time.time() - touched >= TOUCH_EVERY:
                touched = time.time()
                with contextlib.suppress(OSError):
                    os.utime(".")
            self.reap()
        self.finish()

    def pass_input(self) -> None:
        try:
            self.typed = self.typed[os.write(self.feed, self.typed) :]
        except BlockingIOError:
            return
        except OSError:
            self.end_input()

    def end_input(self) -> None:
        self.takes_input, self.typed = False, b""
        os.close(self.input)
        os.close(self.feed)

    def take_output(self) -> bool:
        """Returns whether the stream is still open."""
        try:
            data = os.read(self.output, CHUNK)
        except BlockingIOError:
            return True
        except OSError:
            return False
        if data:
            self.log.add(data)
        for client in self.clients:
            # A client that has not read the last ones will look at the log anyway.
            with contextlib.suppress(OSError):
                client.send(b".")
        return bool(data)

    def attend(self, source: "Any") -> None:
        if source == self.wakeup_reader:
            os.read(source, 4096)
        elif source == self.input and self.takes_input:
            self.typed = os.read(source, CHUNK)
            if not self.typed:
                self.end_input()
        elif source is self.listener:
            client = self.listener.accept()[0]
            client.setblocking(False)
            self.clients.append(client)
        elif source in self.clients:
            order = b""
            with contextlib.suppress(ConnectionError):
                order = source.recv(1)
            if order == record.KILL:
                self.is_killed = True
                return
            with source:
                self.clients.remove(source)
                if order == record.CLOSE_INPUT and not self.is_terminal:
                    os.unlink("input")
                    os.close(self.input_holder)

    def finish(self) -> None:
        self.is_killed &= self.status is None
        if self.is_killed:
            self.end_tree()
        deadline = time.monotonic() + LAST_OUTPUT
        while select.select([self.output], [], [], max(deadline - time.monotonic(), 0))[0]:
            if not self.take_output() or time.monotonic() > deadline + 1:
                break
        status = int(signal.SIGKILL) if self.status is None else self.status
        code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        with contextlib.suppress(OSError):
            seconds = max(time.time() - self.began, 0)
            record.write_end({"code": code, "killed": self.is_killed, "seconds": seconds})
        if self.takes_input:
            self.end_input()
        for each in [self.listener, *self.clients]:
            each.close()
        # What the job left behind gets no SIGPIPE.
        os.set_blocking(self.output, True)
        with contextlib.suppress(OSError):
            while os.read(self.output, CHUNK):
                self.reap()
