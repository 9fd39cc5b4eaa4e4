"""File operations. `resident/files.rs` is the host's side, and `Backend` says what each must do."""

import errno
import os
import stat

from calls import Call, operation
from wire import Failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Iterator

    from calls import Operation

CHUNK = 1 << 18
UTF16 = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}


def on_path(name: str) -> "Callable[[Operation], Operation]":
    """Registers an operation whose errors name the requested path, never a temporary file."""

    def register(function: "Operation") -> "Operation":
        def run(call: Call) -> object:
            subject = call.args.get("subject") or call.args["path"]
            try:
                return function(call)
            except OSError as error:
                code = error.errno or errno.EIO
                kind = errno.errorcode.get(code, "failed")
                raise Failure(kind, f"{subject}: {os.strerror(code)}") from None
            except Failure as failure:
                raise Failure(failure.kind, f"{subject}: {failure}") from None

        return operation(name)(run)

    return register


def refusal(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def need_regular(about: os.stat_result) -> None:
    if stat.S_ISDIR(about.st_mode):
        raise refusal(errno.EISDIR)
    if not stat.S_ISREG(about.st_mode):
        raise Failure("not_regular_file", "not a regular file")


class Opened:
    """A regular file, open for reading while the block lasts."""

    def __init__(self, path: str) -> None:
        # Check first, as opening a device has side effects. Check again in case it was swapped.
        need_regular(os.stat(path))
        self.fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            self.about = os.fstat(self.fd)
            need_regular(self.about)
        except BaseException:
            os.close(self.fd)
            raise

    def __enter__(self) -> "Opened":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)

    def pieces(self, most: int = 1 << 63) -> "Iterator[bytes]":
        # A buffer much larger than a small file costs more than reading the file.
        size = min(CHUNK, max(self.about.st_size + 1, 1 << 14))
        while most:
            piece = os.read(self.fd, min(size, most))
            if not piece:
                return
            most -= len(piece)
            yield piece


def describe(about: os.stat_result) -> "tuple[int, int, int]":
    return about.st_mode, about.st_size, about.st_mtime_ns // 10**9


@on_path("stat")
def look(call: Call) -> object:
    return describe(os.stat(call.args["path"], follow_symlinks=call.args["follow"]))


@on_path("read")
def read(call: Call) -> object:
    """Sends one line with the mode, size and mtime, and then the file's bytes."""
    with Opened(call.args["path"]) as file:
        header, length = b"%x %d %d\n" % describe(file.about), call.args["length"]
        try:
            if call.args["offset"]:
                os.lseek(file.fd, call.args["offset"], os.SEEK_SET)
        except (OSError, OverflowError):
            # The offset is past the largest file that the filesystem supports.
            length = 0
        # Hold each piece until the next is read, so that the last can be sent with the reply.
        pieces = file.pieces(length)
        held = header + next(pieces, b"")
        for piece in pieces:
            call.write(held)
            held = piece
    call.write(held, last=True)
    return None


class Lines:
    """Counts lines, and keeps those that the host asks for. It mirrors `files/pager.rs`."""

    def __init__(self, skip: int, count: int, line_bytes: int, page_bytes: int) -> None:
        self.skip, self.count, self.line_bytes, self.room = skip, count, line_bytes, page_bytes
        self.kept: "list[bytes]" = []
        self.seen = 0
        self.line = b""
        self.is_open = False

    def feed(self, piece: bytes) -> None:
        if not piece:
            return
        ends = piece.count(b"\n")
        if self.seen + ends >= self.skip and self.room > 0 and self.count:
            unwanted = max(self.skip - self.seen, 0)
            *ended, rest = piece.split(b"\n", unwanted + min(self.count, ends))[unwanted:]
            if ended:
                ended[0], self.line = self.line + ended[0], b""
                self.keep(ended)
            self.line = (self.line + rest[: self.line_bytes])[: self.line_bytes]
        self.seen += ends
        self.is_open = not piece.endswith(b"\n")

    def keep(self, lines: "list[bytes]") -> None:
        """Keeps as many of `lines` as fit the page, each with its newline."""
        self.count -= len(lines)
        block = b"\n".join(lines) + b"\n"
        if len(block) <= self.room and max(map(len, lines)) < self.line_bytes:
            self.kept.append(block)
            self.room -= len(block)
            return
        for line in lines:
            if self.room > 0:
                self.kept.append((line + b"\n")[: self.line_bytes])
                self.room -= len(self.kept[-1])

    def finish(self) -> None:
        if self.is_open:
            if self.count and self.room > 0:
                self.kept.append(self.line)
            self.seen += 1


@on_path("lines")
def read_lines(call: Call) -> object:
    """Writes the head and then the lines, and returns the totals and the head's length."""
    lines = Lines(*call.args["range"])
    with Opened(call.args["path"]) as file:
        pieces, head_bytes, first = file.pieces(), call.args["head"], b""
        for piece in pieces:
            first += piece
            if len(first) >= head_bytes:
                break
        size, head = len(first), first[:head_bytes]
        decoder = None
        if head[:2] in UTF16:
            import codecs

            decoder = codecs.getincrementaldecoder(UTF16[head[:2]])("replace")
        lines.feed(decoder.decode(first).encode() if decoder else first)
        for piece in pieces:
            call.check()
            size += len(piece)
            lines.feed(decoder.decode(piece).encode() if decoder else piece)
        if decoder:
            lines.feed(decoder.decode(b"", True).encode())
    lines.finish()
    call.write(b"".join([head, *lines.kept]), last=True)
    return lines.seen, size, len(head)


@on_path("write")
def write(call: Call) -> object:
    import staged

    return staged.write(call)


@on_path("list")
def list_names(call: Call) -> object:
    """Writes up to `most` names, each ended by a NUL."""
    with os.scandir(os.fsencode(call.args["path"])) as entries:
        names = [entry.name + b"\0" for _, entry in zip(range(call.args["most"]), entries)]
    call.write(b"".join(names), last=True)
    return None


@on_path("remove")
def remove(call: Call) -> object:
    path = call.args["path"]
    (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)
    return None


@on_path("rename")
def rename(call: Call) -> object:
    import staged

    return staged.move(call.args["path"], call.args["to"])
