"""Atomic changes to files.

New content goes to a temporary file first, which is renamed over the target if that keeps its
owner, attributes and hard links. Otherwise the target is overwritten, with a recovery copy.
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
# Our writes hold the directory lock briefly. After this long, assume another program has it.
LOCK_TIMEOUT = 2.0


class Rollback:
    """Records what an operation creates. Leaving the block undoes it all, newest first."""

    def __init__(self) -> None:
        self.undo: "list[tuple[Callable[[Any], object], object]]" = []
        self.dirs: "list[str]" = []

    def __enter__(self) -> "Rollback":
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

    def note(self, link: str, path: str) -> None:
        """Tells the probe what to undo if the guest is killed. See drafts.sh."""
        try:
            os.symlink(path, link)
        except OSError:
            return
        self.undo.append((os.unlink, link))

    def keep(self, path: str) -> None:
        self.undo.remove((os.unlink, path))

    def lock(self, directory: str) -> None:
        """Locks out other writes, in any process, between the condition check and the commit."""
        deadline = time.monotonic() + LOCK_TIMEOUT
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
    """Copies `source` over `target`. Truncates last, so a full disk cannot take the old blocks."""
    os.lseek(source, 0, os.SEEK_SET)
    os.lseek(target, 0, os.SEEK_SET)
    pieces = iter(lambda: os.read(source, CHUNK), b"")
    os.ftruncate(target, sum(append(target, piece) for piece in pieces))


def attributes(path: str) -> "dict[str, bytes]":
    try:
        return {name: os.getxattr(path, name) for name in os.listxattr(path)}
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return {}


def replace(target: str, old: os.stat_result, stage: str, mode: int) -> bool:
    """Renames `stage` over `target` with the same owner and attributes, or returns False."""
    if old.st_nlink != 1 or os.path.dirname(stage) != os.path.dirname(target):
        return False
    # A Mac's Python can copy neither attributes nor access lists.
    if not hasattr(os, "listxattr"):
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


def overwrite(
    rollback: Rollback, target: str, staged: int, recovery: str, mode: int, note: str
) -> None:
    fd = rollback.open(target, os.O_RDWR)
    copy = rollback.create(recovery, 0o600)
    fill(copy, fd)
    rollback.note(note, target)
    try:
        fill(fd, staged)
    except OSError:
        try:
            # Free the staged copy first: restoring the old content may need its space.
            os.ftruncate(staged, 0)
            fill(fd, copy)
        except OSError:
            rollback.keep(recovery)
            why = f"the write failed part way: the old content is in {recovery}"
            raise Failure("in_doubt", why) from None
        raise
    try:
        os.fchmod(fd, mode)
    except OSError:
        # Only the owner may chmod. It matters only for a new mode or a cleared set-id bit.
        return


def write(call: Call) -> int:
    """Writes the upload, and returns how many parents it made."""
    args = call.args
    path, mode, unique = args["path"], args["mode"], os.urandom(6).hex()
    name, scratch_dir = ".errand-" + unique, args["scratch_dir"]
    draft, overwriting = scratch_dir + "/draft-x" + unique, scratch_dir + "/overwriting-x" + unique
    if args["condition"] == "absent":
        check(args)
    target = follow(path)
    stage = os.path.join(os.path.dirname(target), name + ".tmp")
    with Rollback() as rollback:
        try:
            old = os.stat(target)
        except FileNotFoundError:
            old = None
        if old is None:
            check(args)
            rollback.make_parents(path)
            rollback.note(draft, stage)
            fd = rollback.create(stage, 0o666 if mode is None else 0o600)
        else:
            need_regular(old)
            # A rename would replace even a file that its owner has made read-only.
            if not os.access(target, os.W_OK):
                rollback.open(target, os.O_WRONLY)
            rollback.note(draft, stage)
            try:
                fd = rollback.create(stage, 0o600)
            except OSError:
                stage = os.path.join(scratch_dir, name + ".tmp")
                rollback.note(draft + "x", stage)
                overwriting += "x"
                fd = rollback.create(stage, 0o600)
        if sum(append(fd, piece) for piece in iter(call.read, b"")) != args["length"]:
            raise Failure("failed", "the data ended early, so nothing was written")
        if args["condition"] not in ("always", "plain"):
            rollback.lock(os.path.dirname(target))
        check(args)
        if old is None:
            if mode is not None:
                os.fchmod(fd, mode)
            os.rename(stage, target)
        else:
            mode = stat.S_IMODE(old.st_mode) if mode is None else mode
            if not replace(target, old, stage, mode):
                overwrite(rollback, target, fd, stage[:-3] + "old", mode, overwriting)
        return rollback.keep_parents()


def copy_across(rollback: Rollback, source: str, to: str, about: os.stat_result) -> None:
    """As `mv` does between filesystems, this keeps the owner only if it may."""
    if stat.S_ISLNK(about.st_mode):
        os.symlink(os.readlink(source), to)
        rollback.undo.append((os.unlink, to))
        return
    fd = rollback.create(to, 0o600)
    fill(fd, rollback.open(source, os.O_RDONLY))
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
    with Rollback() as rollback:
        rollback.make_parents(to)
        try:
            os.rename(source, to)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            copy_across(rollback, source, to, about)
            os.unlink(source)
            rollback.keep(to)
        return rollback.keep_parents()
