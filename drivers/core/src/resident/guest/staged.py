"""Changes to files that are whole or not at all.

New content gathers in a file of its own, and then takes the old content's place: by a rename
where that keeps the file's identity, and else by overwriting it while a recovery copy exists.
"""

import errno
import fcntl
import os
import stat
import time

from calls import Call
from files import CHUNK, Opened, need_regular, refusal
from wire import Failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

MAX_LINKS = 40
# A write holds its directory's lock for a moment, so who holds it this long is something else.
LOCK_PATIENCE = 2.0


class Traces:
    """What an operation has made. Leaving the block takes all of it back, the latest first."""

    def __init__(self) -> None:
        self.undo: "list[tuple[Callable[[Any], object], object]]" = []
        self.dirs: "list[str]" = []

    def __enter__(self) -> "Traces":
        return self

    def __exit__(self, *_: object) -> None:
        for action, subject in reversed([(os.rmdir, path) for path in self.dirs] + self.undo):
            try:
                action(subject)
            except OSError:
                continue

    def make_parents(self, path: str) -> None:
        missing = []
        path = os.path.dirname(path)
        while path != "/" and not os.path.isdir(path):
            missing.append(path)
            path = os.path.dirname(path)
        for path in reversed(missing):
            try:
                os.mkdir(path)
                self.dirs.append(path)
            except FileExistsError:
                if not os.path.isdir(path):
                    raise refusal(errno.ENOTDIR) from None

    def keep_parents(self) -> int:
        count, self.dirs = len(self.dirs), []
        return count

    def open(self, path: str, flags: int, mode: int = 0) -> int:
        fd = os.open(path, flags, mode)
        self.undo.append((os.close, fd))
        return fd

    def create(self, path: str, mode: int) -> int:
        fd = self.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
        self.undo.append((os.unlink, path))
        return fd

    def keep(self, path: str) -> None:
        self.undo.remove((os.unlink, path))

    def lock(self, directory: str) -> None:
        """Keeps other writes, in any process, out from the check of a condition to the commit."""
        deadline = time.monotonic() + LOCK_PATIENCE
        try:
            fd = self.open(directory, os.O_RDONLY)
            while time.monotonic() < deadline:
                try:
                    return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    time.sleep(0.0005)
        except OSError:
            return None


def follow(path: str) -> str:
    """Where the links at `path` lead, whether or not anything is there."""
    for _ in range(MAX_LINKS + 1):
        try:
            path = os.path.join(os.path.dirname(path), os.readlink(path))
        except OSError:
            return path
    raise refusal(errno.ELOOP)


def is_plain(start: bytes, is_cut: bool) -> bool:
    try:
        start.decode()
    except UnicodeDecodeError as error:
        if not (is_cut and error.reason == "unexpected end of data"):
            return False
    return not start.startswith(b"\xef\xbb\xbf") and b"\r\n" not in start


def check(args: "Any") -> None:
    path, condition = args["path"], args["condition"]
    if condition == "absent" and os.path.lexists(path):
        raise refusal(errno.EEXIST)
    if condition in ("always", "absent"):
        return
    try:
        with Opened(path) as file:
            if condition == "plain":
                start = b"".join(file.pieces(args["plain_bytes"]))
                holds = is_plain(start, len(start) == args["plain_bytes"])
            else:
                import hashlib

                digest = hashlib.sha256()
                for piece in file.pieces():
                    digest.update(piece)
                holds = digest.hexdigest() == condition
    except FileNotFoundError:
        holds = condition == "plain"
    if not holds:
        raise Failure("changed", "the file has changed: read it again")


def append(fd: int, data: bytes) -> int:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(fd, rest) :]
    return len(data)


def fill(target: int, source: int) -> None:
    """Truncates last, so that the old content keeps its blocks on a full disk."""
    os.lseek(source, 0, os.SEEK_SET)
    os.lseek(target, 0, os.SEEK_SET)
    pieces = iter(lambda: os.read(source, CHUNK), b"")
    os.ftruncate(target, sum(append(target, piece) for piece in pieces))


def attributes(path: str) -> "dict[str, bytes]":
    if not hasattr(os, "listxattr"):
        return {}
    try:
        return {name: os.getxattr(path, name) for name in os.listxattr(path)}
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return {}


def replace(target: str, old: os.stat_result, stage: str, mode: int) -> bool:
    """Gives the staged file the old one's identity and its place, if that can be done."""
    if old.st_nlink != 1 or os.path.dirname(stage) != os.path.dirname(target):
        return False
    try:
        new = os.stat(stage)
        if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
            os.chown(stage, old.st_uid, old.st_gid)
        wanted, present = attributes(target), attributes(stage)
        for name in present.keys() - wanted.keys():
            os.removexattr(stage, name)
        for name, value in wanted.items() - present.items():
            os.setxattr(stage, name, value)
        os.chmod(stage, mode)
        os.rename(stage, target)
    except OSError:
        return False
    return True


def overwrite(traces: Traces, target: str, staged: int, recovery: str, mode: int) -> None:
    fd = traces.open(target, os.O_RDWR)
    copy = traces.create(recovery, 0o600)
    fill(copy, fd)
    try:
        fill(fd, staged)
    except OSError:
        try:
            # The staged content's space may be what the old content needs.
            os.ftruncate(staged, 0)
            fill(fd, copy)
        except OSError:
            traces.keep(recovery)
            why = f"the write failed part way: the old content is in {recovery}"
            raise Failure("in_doubt", why) from None
        raise
    try:
        os.fchmod(fd, mode)
    except OSError:
        # Only the owner may do this, and only a set-id bit or a new mode needs it.
        return


def write(call: Call) -> int:
    """Writes the upload, and returns how many parents it made."""
    args = call.args
    path, mode, name = args["path"], args["mode"], ".errand-" + os.urandom(6).hex()
    if args["condition"] == "absent":
        check(args)
    target = follow(path)
    stage = os.path.join(os.path.dirname(target), name + ".tmp")
    with Traces() as traces:
        try:
            old = os.stat(target)
        except FileNotFoundError:
            old = None
        if old is None:
            check(args)
            traces.make_parents(path)
            fd = traces.create(stage, 0o666 if mode is None else 0o600)
        else:
            need_regular(old)
            # A rename would replace even a file that its owner has made read-only.
            if not os.access(target, os.W_OK):
                traces.open(target, os.O_WRONLY)
            try:
                fd = traces.create(stage, 0o600)
            except OSError:
                stage = os.path.join(args["scratch_dir"], name + ".tmp")
                fd = traces.create(stage, 0o600)
        if sum(append(fd, piece) for piece in iter(call.read, b"")) != args["length"]:
            raise Failure("failed", "the data ended early, so nothing was written")
        if args["condition"] not in ("always", "plain"):
            traces.lock(os.path.dirname(target))
        check(args)
        if old is None:
            if mode is not None:
                os.fchmod(fd, mode)
            os.rename(stage, target)
        else:
            mode = stat.S_IMODE(old.st_mode) if mode is None else mode
            if not replace(target, old, stage, mode):
                overwrite(traces, target, fd, stage[:-3] + "old", mode)
        return traces.keep_parents()


def copy_across(traces: Traces, source: str, to: str, about: os.stat_result) -> None:
    """As `mv` does between filesystems, this keeps the owner only if it may."""
    if stat.S_ISLNK(about.st_mode):
        os.symlink(os.readlink(source), to)
        traces.undo.append((os.unlink, to))
        return
    fd = traces.create(to, 0o600)
    fill(fd, traces.open(source, os.O_RDONLY))
    os.utime(fd, ns=(about.st_atime_ns, about.st_mtime_ns))
    try:
        os.fchown(fd, about.st_uid, about.st_gid)
    except OSError:
        os.fchmod(fd, about.st_mode & 0o777)
    else:
        os.fchmod(fd, stat.S_IMODE(about.st_mode))


def move(source: str, to: str) -> int:
    """Renames a file or a link, and returns how many parents it made."""
    about = os.lstat(source)
    if not stat.S_ISLNK(about.st_mode):
        need_regular(about)
    if os.path.lexists(to):
        raise refusal(errno.EEXIST)
    with Traces() as traces:
        traces.make_parents(to)
        try:
            os.rename(source, to)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            copy_across(traces, source, to, about)
            os.unlink(source)
            traces.keep(to)
        return traces.keep_parents()
