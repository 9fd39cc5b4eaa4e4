"""Many files at once, for checkpoints. `contract/disk.rs` says what each operation must do, and
`resident/disk.rs` is the host's side."""

import errno
import os
import stat
import struct
import time

from calls import Call, operation
from files import CHUNK
from search import Answer, words

# Mode, inode, size, mtime, ctime, and the lengths of the name and of a link's target.
ENTRY = struct.Struct(">IQQQQHH")
# Mode, the bytes of its entries or -1, whether it is a repository, and its ignore files' lengths.
LISTING = struct.Struct(">Iq?II")
# Action, mode, whether an inode, a size and an mtime are expected, those, and two lengths.
STEP = struct.Struct(">BI?QQQIQ")
PIECE = struct.Struct(">i")
END, GONE, UNREADABLE = (PIECE.pack(number) for number in (0, -1, -2))
REMOVE, REMOVE_DIR, MAKE_DIR, SET_MODE, WRITE, LINK = range(6)
BITS = (1 << 64) - 1
PLAINLY = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


@operation("real_path")
def real_path(call: Call) -> None:
    call.write(os.fsencode(os.path.realpath(call.args)), last=True)


def ignore_file(path: bytes, most: int) -> bytes:
    try:
        if not stat.S_ISREG(os.lstat(path).st_mode):
            return b""
        with open(os.open(path, PLAINLY), "rb") as file:
            return file.read(most) or b""
    except OSError:
        return b""


def entries_of(directory: bytes, most: int) -> "list[bytes]":
    found: "list[bytes]" = []
    pack, lstat, is_link = ENTRY.pack, os.lstat, stat.S_ISLNK
    fd = os.open(directory, PLAINLY | os.O_DIRECTORY)
    try:
        with os.scandir(directory + b"/.") as entries:
            for _, entry in zip(range(most + 1), entries):
                name = entry.name
                try:
                    about = lstat(name, dir_fd=fd)
                    mode = about.st_mode
                    link = os.readlink(name, dir_fd=fd) if is_link(mode) else b""
                except OSError as error:
                    # It has gone, or is no longer a link.
                    if error.errno in (errno.ENOENT, errno.EINVAL):
                        continue
                    raise
                modified, changed = about.st_mtime_ns & BITS, about.st_ctime_ns & BITS
                head = pack(
                    mode, about.st_ino, about.st_size, modified, changed, len(name), len(link)
                )
                found.append(head + name + link)
    finally:
        os.close(fd)
    return found


@operation("list")
def list_directories(call: Call) -> None:
    directories, most = words(call), call.args["most"]
    names, left = [b"/" + os.fsencode(name) for name in call.args["ignore_files"]], most
    with Answer(call) as answer:
        answer.add(struct.pack(">q", int(time.time() * 1e9)))
        for index, directory in enumerate(directories):
            call.check()
            mode, length, block = 0, -1, b""
            is_above = index < call.args["above"]
            try:
                mode = os.lstat(directory).st_mode
                if stat.S_ISDIR(mode) and not is_above:
                    entries = entries_of(directory, most)
                    block = b"".join(entries)
                    left, length = left - len(entries), len(block)
            except (FileNotFoundError, NotADirectoryError):
                mode = 0
            except OSError:
                mode = mode or stat.S_IFDIR
            is_repository, texts = False, [b"", b""]
            if is_above or b".git" in block:
                is_repository = os.path.lexists(directory + b"/.git")
                texts = [ignore_file(directory + it, call.args["ignore_bytes"]) for it in names]
            head = LISTING.pack(mode, length, is_repository, *map(len, texts))
            answer.add(b"".join((head, *texts, block)))
            if left < 0:
                break


def send(answer: Answer, path: bytes, most: int) -> bytes:
    """Adds the file's pieces, and returns the mark that ends them."""
    try:
        fd = os.open(path, PLAINLY)
        try:
            about = os.fstat(fd)
            if not stat.S_ISREG(about.st_mode):
                return UNREADABLE
            size = min(CHUNK, max(about.st_size + 1, 1 << 12))
            while True:
                piece = os.read(fd, min(size, most))
                if not piece:
                    return END
                most -= len(piece)
                answer.add(PIECE.pack(len(piece)) + piece)
        finally:
            os.close(fd)
    except (FileNotFoundError, NotADirectoryError):
        return GONE
    except OSError:
        return UNREADABLE


@operation("fetch")
def fetch(call: Call) -> None:
    with Answer(call) as answer:
        for path in words(call):
            call.check()
            answer.add(send(answer, path, call.args))


class Upload:
    """The upload, by lengths."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.rest = memoryview(b"")
        # How much of the present step's content is still to come.
        self.owed = 0

    def piece(self) -> memoryview:
        if self.owed and not self.rest:
            self.rest = memoryview(self.call.read())
            if not self.rest:
                raise EOFError("the steps ended early")
        piece, self.rest = self.rest[: self.owed], self.rest[self.owed :]
        self.owed -= len(piece)
        return piece

    def take(self, length: int) -> bytes:
        self.owed = length
        return b"".join(iter(self.piece, b""))


class Changer:
    def __init__(self, call: Call) -> None:
        self.upload = Upload(call)
        self.root = self.upload.take(call.args["root_bytes"])
        self.draft = os.fsencode(call.args["draft"])
        self.moved_on = OSError(errno.EBUSY, call.args["moved_on"])

    def open_directory(self, parts: "list[bytes]") -> int:
        fd = os.open(self.root, PLAINLY | os.O_DIRECTORY)
        for part in parts:
            try:
                inner = os.open(part, PLAINLY | os.O_DIRECTORY, dir_fd=fd)
            finally:
                os.close(fd)
            fd = inner
        return fd

    def step(self, path: bytes, action: int, mode: int, expected: object) -> None:
        if not path:
            if action == MAKE_DIR:
                return os.makedirs(self.root)
            return set_mode(self.root, None, mode)
        *parts, name = path.split(b"/")
        fd = self.open_directory(parts)
        try:
            if action == REMOVE:
                self.check(name, fd, expected)
                os.unlink(name, dir_fd=fd)
            elif action == REMOVE_DIR:
                os.rmdir(name, dir_fd=fd)
            elif action == SET_MODE:
                set_mode(name, fd, mode)
            elif action == WRITE:
                self.write(name, fd, mode, expected)
            elif action == MAKE_DIR:
                os.mkdir(name, mode, dir_fd=fd)
                give(name, fd, os.fstat(fd))
            else:
                os.symlink(self.upload.take(self.upload.owed), name, dir_fd=fd)
                give(name, fd, os.fstat(fd))
        finally:
            os.close(fd)

    def check(self, name: bytes, fd: int, expected: object) -> os.stat_result:
        """Returns what describes the path, or its directory if nothing is there."""
        try:
            about = os.lstat(name, dir_fd=fd)
            found = (about.st_ino, about.st_size, about.st_mtime_ns & BITS)
        except FileNotFoundError:
            about, found = os.fstat(fd), None
        if found != expected:
            raise self.moved_on
        return about

    def write(self, name: bytes, fd: int, mode: int, expected: object) -> None:
        draft = os.open(self.draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=fd)
        try:
            with open(draft, "wb") as file:
                file.writelines(iter(self.upload.piece, b""))
                file.flush()
                give(self.draft, fd, self.check(name, fd, expected))
                os.fchmod(draft, mode)
            os.rename(self.draft, name, src_dir_fd=fd, dst_dir_fd=fd)
        except BaseException:
            os.unlink(self.draft, dir_fd=fd)
            raise


def give(name: bytes, fd: int, owner: os.stat_result) -> None:
    if os.geteuid() == 0:
        try:
            os.chown(name, owner.st_uid, owner.st_gid, dir_fd=fd, follow_symlinks=False)
        except OSError:
            return


def set_mode(name: bytes, directory: "int | None", mode: int) -> None:
    try:
        fd = os.open(name, PLAINLY, dir_fd=directory)
    except PermissionError:
        # A link would have failed in another way.
        return os.chmod(name, mode, dir_fd=directory)
    try:
        os.fchmod(fd, mode)
    finally:
        os.close(fd)


@operation("change")
def change(call: Call) -> object:
    changer, failures = Changer(call), []
    upload = changer.upload
    for index in range(call.args["steps"]):
        call.check()
        action, mode, expects, *stamp, path_bytes, size = STEP.unpack(upload.take(STEP.size))
        path = upload.take(path_bytes)
        upload.owed = size
        try:
            changer.step(path, action, mode, tuple(stamp) if expects else None)
        except OSError as error:
            failures.append((index, error.strerror))
        while upload.piece():
            pass
    return len(failures), failures[: call.args["max_failures"]]
