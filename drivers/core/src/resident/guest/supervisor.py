"""A supervisor runs one process at a time, and cleans up its tree even if the guest dies."""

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

    from fork_server import Channel
else:
    import _signal as signal

PR_SET_CHILD_SUBREAPER = 36
DEFAULT_PATH = b"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
# Seconds from TERM to KILL, and from KILL to giving up on a process that will not die.
GRACE = 1.0
KILL_TIMEOUT = 3.0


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
        if os.access(candidate, os.F_OK):
            if os.access(candidate, os.X_OK) and not os.path.isdir(candidate):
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


def swap_oom_score(score: bytes) -> bytes:
    """Sets how soon the kernel kills this process and its next children. Returns the old value."""
    try:
        with open("/proc/self/oom_score_adj", "r+b", 0) as file:
            old = os.pread(file.fileno(), 16, 0)
            file.write(score)
            return old
    except OSError:
        return b""


def launch(job: "Any", fds: "list[int]") -> int:
    """Starts the job, or raises an error that names what is at fault."""
    try:
        os.chdir(job["cwd"])
    except OSError as error:
        number = errno.ENOTDIR if error.errno in NOT_THERE else error.errno
        raise OSError(
            number, f"cannot work in this directory: {error.strerror}", job["cwd"]
        ) from None
    argv = job["argv"]
    # When the sandbox's memory runs out, the kernel is to kill commands and not the guest.
    own_score = swap_oom_score(b"1000") if job["expendable"] else b""
    try:
        program = locate(argv[0], job["env"].get(b"PATH", DEFAULT_PATH))
        try:
            return spawn(program, argv, job, fds)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            return spawn(b"/bin/sh", [b"sh", program, *argv[1:]], job, fds)
    except OSError as error:
        number = errno.ENOENT if error.errno in NOT_THERE else error.errno or errno.EINVAL
        raise OSError(number, os.strerror(number), argv[0]) from None
    finally:
        os.chdir("/")
        if own_score:
            swap_oom_score(own_score)


class Reaper:
    """As a subreaper it inherits every orphan, so its descendants are exactly the job's tree."""

    def __init__(self) -> None:
        self.subreaper = PRCTL is not None and PRCTL(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
        self.pid = 0
        self.status: "int | None" = None
        self.wakeup_reader, wakeup_writer = os.pipe()
        os.set_blocking(wakeup_writer, False)
        signal.set_wakeup_fd(wakeup_writer)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def reap(self) -> bool:
        """Reaps dead children, and returns whether any child is still alive."""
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
        from process_tree import ProcessTree

        tree = ProcessTree(self.pid, os.getpid())
        tree.signal(signal.SIGTERM, signal.SIGCONT)
        start = time.monotonic()
        while self.reap() or (not self.subreaper and tree.members()):
            waited = time.monotonic() - start
            if waited > GRACE + KILL_TIMEOUT:
                return
            if waited > GRACE:
                tree.signal(signal.SIGKILL)
            if select.select([self.wakeup_reader], [], [], 0.02)[0]:
                os.read(self.wakeup_reader, 4096)


class Supervisor(Reaper):
    def __init__(self, channel: "Channel") -> None:
        super().__init__()
        self.channel = channel
        self.poller = select.poll()
        self.poller.register(self.wakeup_reader, select.POLLIN)
        self.poller.register(channel.fd, select.POLLIN)

    def serve(self) -> None:
        while True:
            job, fds = self.channel.receive()
            # Skip anything else: it is a signal or kill that arrived after the last job ended.
            if job is None or (isinstance(job, dict) and not self.run(job, fds)):
                return

    def tell(self, *message: object) -> None:
        try:
            self.channel.send(message)
        except OSError:
            # The guest has died; the next read says so.
            return

    def run(self, job: "Any", fds: "list[int]") -> bool:
        """Runs one job to its end, and returns whether this supervisor can be reused."""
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
        # If leftovers remain, exit and let init adopt them, or they would join the next job's tree.
        reusable = not self.reap()
        status = int(signal.SIGKILL) if self.status is None else self.status
        self.tell("exited", status, ending == "timeout", reusable)
        return reusable

    def watch(self, timeout: "float | None") -> str:
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        while True:
            left = deadline - time.monotonic()
            ready = dict(self.poller.poll(min(max(left, 0), 3600) * 1000))
            if self.wakeup_reader in ready:
                os.read(self.wakeup_reader, 4096)
            self.reap()
            if self.status is not None:
                return "exit"
            if left <= 0:
                return "timeout"
            if self.channel.fd in ready:
                order, _ = self.channel.receive()
                if not isinstance(order, int):
                    return "kill"
                try:
                    os.killpg(self.pid, order)
                except OSError:
                    continue
