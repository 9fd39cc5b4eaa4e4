"""A keeper runs one process at a time, and answers for its whole tree even if the guest dies."""

import errno
import os
import select
import sys
import time

import scratch

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any

    from nursery import Line
else:
    import _signal as signal

PR_SET_CHILD_SUBREAPER = 36
DEFAULT_PATH = b"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# From TERM to KILL, and from KILL to giving up on what cannot be killed.
GRACE = 1.0
LAST_CHANCE = 3.0


def find_prctl() -> "Any":
    try:
        import ctypes

        return ctypes.CDLL(None).prctl
    except (ImportError, OSError, AttributeError):
        return None


PRCTL = find_prctl()


def locate(name: bytes, path: bytes) -> bytes:
    if b"/" in name:
        return name
    problem = errno.ENOENT
    for directory in path.split(b":"):
        candidate = (directory or b".") + b"/" + name
        if os.access(candidate, os.F_OK) and not os.path.isdir(candidate):
            if os.access(candidate, os.X_OK):
                return candidate
            problem = errno.EACCES
    raise OSError(problem, os.strerror(problem))


def spawn(program: bytes, argv: "list[bytes]", job: "Any", fds: "list[int]") -> int:
    moves = list(zip(fds, (0, 1, 2, 8, 9)))
    if sys.version_info >= (3, 8) and not job["terminal"]:
        actions = [(os.POSIX_SPAWN_DUP2, *move) for move in moves]
        try:
            return os.posix_spawn(program, argv, job["env"], file_actions=actions, setsid=True)
        except (NotImplementedError, AttributeError):
            pass
    if job["terminal"]:
        import fcntl
        import termios
    report, reporter = os.pipe()
    with open(report, "rb", 0) as failure:
        try:
            pid = os.fork()
            if pid == 0:
                try:
                    os.setsid()
                    for source, number in moves:
                        os.dup2(source, number)
                    if job["terminal"]:
                        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
                    os.execve(program, argv, job["env"])
                except OSError as error:
                    os.write(reporter, bytes([error.errno or errno.EINVAL]))
                finally:
                    os._exit(127)
        finally:
            os.close(reporter)
        problem = failure.read(1)
    if problem:
        os.waitpid(pid, 0)
        raise OSError(problem[0], os.strerror(problem[0]))
    return pid


def launch(job: "Any", fds: "list[int]") -> int:
    """Starts the job, or raises an error that names what is at fault."""
    try:
        os.chdir(job["cwd"])
    except OSError as error:
        number = errno.ENOTDIR if error.errno == errno.ENOENT else error.errno
        raise OSError(
            number, f"cannot work in this directory: {error.strerror}", job["cwd"]
        ) from None
    argv = job["argv"]
    try:
        program = locate(argv[0], job["env"].get(b"PATH", DEFAULT_PATH))
        try:
            return spawn(program, argv, job, fds)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            return spawn(b"/bin/sh", [b"sh", program, *argv[1:]], job, fds)
    except OSError as error:
        raise OSError(error.errno, error.strerror, argv[0]) from None
    finally:
        os.chdir("/")


class Keeper:
    """As a subreaper it inherits every orphan, so its descendants are exactly the job's tree."""

    def __init__(self, line: "Line") -> None:
        self.line = line
        self.subreaper = PRCTL is not None and PRCTL(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
        self.pid = 0
        self.status: "int | None" = None
        self.alarm, button = os.pipe()
        os.set_blocking(button, False)
        signal.set_wakeup_fd(button)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self.poller = select.poll()
        self.poller.register(self.alarm, select.POLLIN)
        self.poller.register(line.fd, select.POLLIN)

    def serve(self) -> None:
        while True:
            job, fds = self.line.receive()
            # Anything else is an order that crossed the last job's end.
            if job is None or (isinstance(job, dict) and not self.run(job, fds)):
                return

    def tell(self, *message: object) -> None:
        try:
            self.line.send(message)
        except OSError:
            # The guest has died; the next read says so.
            return

    def run(self, job: "Any", fds: "list[int]") -> bool:
        """Sees one job through, and says whether this keeper is fit for another."""
        try:
            self.pid, self.status = launch(job, fds), None
        except OSError as error:
            self.tell("refused", error.errno, error.strerror, error.filename)
            return True
        finally:
            for fd in fds:
                os.close(fd)
        self.tell("started", self.pid)
        ending = self.watch(job["timeout"])
        if ending != "exit" or job["end_leftovers"]:
            self.end_tree()
        if job["run_dir"]:
            scratch.remove(job["run_dir"])
        # Leftovers must not count as the next job's tree: this keeper exits, and init gets them.
        reusable = not self.reap()
        status = int(signal.SIGKILL) if self.status is None else self.status
        self.tell("exited", status, ending == "timeout", reusable)
        return reusable

    def watch(self, timeout: "float | None") -> str:
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        while True:
            left = deadline - time.monotonic()
            ready = dict(self.poller.poll(min(max(left, 0), 3600) * 1000))
            if self.alarm in ready:
                os.read(self.alarm, 4096)
            self.reap()
            if self.status is not None:
                return "exit"
            if left <= 0:
                return "timeout"
            if self.line.fd in ready:
                order, _ = self.line.receive()
                if not isinstance(order, int):
                    return "kill"
                try:
                    os.killpg(self.pid, order)
                except OSError:
                    continue

    def reap(self) -> bool:
        """Collects the dead, and says whether any child lives."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self.pid and self.status is None:
                self.status = status

    def end_tree(self) -> None:
        if self.subreaper and not self.reap():
            return
        from offspring import Offspring

        tree = Offspring(self.pid, os.getpid())
        tree.signal(signal.SIGTERM, signal.SIGCONT)
        start = time.monotonic()
        while self.reap() or (not self.subreaper and tree.members()):
            waited = time.monotonic() - start
            if waited > GRACE + LAST_CHANCE:
                return
            if waited > GRACE:
                tree.signal(signal.SIGKILL)
            if select.select([self.alarm], [], [], 0.02)[0]:
                os.read(self.alarm, 4096)
