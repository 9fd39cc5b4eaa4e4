"""The target's part of a search: it lists directories, and leaves out lines that cannot match.

`search/remote.rs` describes the answers. Paths come as the upload, each ended by a NUL.
"""

import os
import stat

from calls import Call, operation

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

CHUNK = 1 << 16
UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")
# Sending a file of this size costs less than picking its lines.
SMALL = 1024
# The host shows less than this of a line that does not match.
MAX_CONTEXT_LINE = 4096


class Answer:
    """Gathers small writes. Leaving the block sends the rest."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.pending = bytearray()

    def __enter__(self) -> "Answer":
        return self

    def __exit__(self, *_: object) -> None:
        self.call.write(bytes(self.pending), last=True)

    def add(self, data: bytes) -> None:
        self.pending += data
        if len(self.pending) >= CHUNK:
            self.call.write(bytes(self.pending))
            self.pending.clear()


def words(call: Call) -> "list[bytes]":
    return b"".join(iter(call.read, b"")).split(b"\0")[:-1]


def open_plainly(path: bytes) -> int:
    """Does not wait if the file has become a FIFO since it was listed."""
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)


def add_ignores(answer: Answer, directory: bytes) -> None:
    if os.path.exists(directory + b".git"):
        answer.add(b"g\0")
    for kind, name in enumerate(answer.call.args["ignore_files"]):
        path = directory + os.fsencode(name)
        if os.path.isfile(path) and os.access(path, os.R_OK):
            with open(open_plainly(path), "rb") as file:
                text = file.read(answer.call.args["max_ignore_file"])
            answer.add(b"%d%s\0" % (kind, text.replace(b"\0", b"")))


def verdict_on(root: bytes) -> bytes:
    """The record that ends the answer for a root that is not a directory. Empty for a directory."""
    try:
        mode = os.stat(root).st_mode
    except OSError as error:
        return b"P\0" if isinstance(error, PermissionError) else b"N\0"
    if stat.S_ISREG(mode):
        return b"F\0" if os.access(root, os.R_OK) else b"P\0"
    return b"" if stat.S_ISDIR(mode) else b"S\0"


def add_listing(answer: Answer, directory: bytes, queue: "list[bytes]") -> int:
    """Lists one directory, and says how many entries it saw."""
    answer.add(b"D%s\0" % directory)
    try:
        # The trailing dot makes this fail on a directory that is readable but not searchable.
        entries = os.scandir(directory + b".")
    except OSError:
        answer.add(b"U\0")
        return 0
    count, has_hidden = 0, False
    with entries:
        for entry in entries:
            name = entry.name
            is_hidden = name.startswith(b".")
            count, has_hidden = count + 1, has_hidden or is_hidden
            if entry.is_file(follow_symlinks=False):
                answer.add(b"f%s\0" % name)
            elif entry.is_dir(follow_symlinks=False):
                answer.add(b"d%s\0" % name)
                if not is_hidden:
                    queue.append(directory + name + b"/")
            else:
                answer.add((b"l%s\0" if os.path.isdir(entry.path) else b"o%s\0") % name)
    if has_hidden:
        add_ignores(answer, directory)
    return count


@operation("walk")
def walk(call: Call) -> None:
    queue, left = words(call), call.args["budget"]
    with Answer(call) as answer:
        if call.args["is_first"]:
            verdict = verdict_on(queue[0])
            if verdict:
                answer.add(verdict)
                return
            queue[0] = os.path.realpath(queue[0]).rstrip(b"/") + b"/"
            above = b""
            for part in queue[0].split(b"/")[:-2]:
                above += part + b"/"
                answer.add(b"A%s\0" % above)
                add_ignores(answer, above)
        for directory in queue:
            call.check()
            left -= 1 + add_listing(answer, directory, queue)
            if left <= 0:
                break
        answer.add(b"Z\0")


def is_utf8(text: bytes) -> bool:
    try:
        text.decode()
    except UnicodeDecodeError:
        return False
    return True


class Binary(Exception):
    """The file holds a NUL."""


class Scanner:
    """Scans files one at a time, and adds each one's section to the answer."""

    def __init__(self, answer: Answer, literals: "list[bytes]") -> None:
        self.answer = answer
        self.literals = literals
        self.mark = os.fsencode(answer.call.args["mark"])
        self.fold: bool = answer.call.args["fold"]
        self.context: int = answer.call.args["context"]
        self.max_line: int = answer.call.args["max_line"]
        self.is_named: bool = answer.call.args["is_named"]
        self.seeks_binary: bool = answer.call.args["seeks_binary"]
        self.seeks_encoding: bool = answer.call.args["seeks_encoding"]
        self.overlap = max(map(len, literals), default=0)
        self.index = 0
        self.is_in_section = False

    def scan(self, index: int, path: bytes) -> None:
        self.index = index
        try:
            descriptor = open_plainly(path)
            try:
                self.send(descriptor)
            finally:
                os.close(descriptor)
        except Binary:
            if self.is_in_section or self.seeks_binary:
                self.seeks_binary = False
                self.end()
                self.add(b"B", b"")
        except OSError:
            self.end()
            self.add(b"U", b"")
        self.end()

    def add(self, kind: bytes, body: bytes) -> None:
        if not self.is_in_section:
            self.is_in_section = True
            self.answer.add(b"%s%d%s" % (kind, self.index, self.mark))
        self.answer.add(body)

    def end(self) -> None:
        if self.is_in_section:
            self.is_in_section = False
            self.answer.add(self.mark)

    def send(self, descriptor: int) -> None:
        first = os.read(descriptor, CHUNK)
        is_utf16 = first.startswith(UTF16_MARKS)
        chunks = self.chunks(descriptor, first, is_utf16 or self.is_named)
        # The host says of a named file if it looks like UTF-16 with no mark.
        is_odd = is_utf16 or (self.is_named and first[:2].count(0) == 1)
        if is_odd or not self.literals or (len(first) <= SMALL and self.holds_literal(first)):
            for chunk in chunks:
                self.add(b"W", chunk)
        elif self.seeks_encoding:
            self.send_lines(self.checked(self.blocks(chunks)))
        else:
            self.send_lines(self.blocks(chunks))

    def chunks(self, descriptor: int, chunk: bytes, may_hold_nul: bool) -> "Iterator[bytes]":
        while chunk:
            self.answer.call.check()
            if not may_hold_nul and b"\0" in chunk:
                raise Binary
            yield chunk
            chunk = os.read(descriptor, CHUNK)

    def checked(self, blocks: "Iterator[bytes]") -> "Iterator[bytes]":
        """Passes the blocks on, and after the last tells the host if they were not UTF-8."""
        is_valid = True
        for block in blocks:
            is_valid = is_valid and is_utf8(block)
            yield block
        if not is_valid:
            self.seeks_encoding = False
            self.end()
            self.add(b"E", b"")

    def blocks(self, chunks: "Iterator[bytes]") -> "Iterator[bytes]":
        """Whole lines, with no newline after the last."""
        partial = bytearray()
        for chunk in chunks:
            end = chunk.rfind(b"\n")
            if end >= 0:
                yield bytes(partial) + chunk[:end]
                partial = bytearray(chunk[end + 1 :])
            elif len(partial) < self.max_line + CHUNK:
                partial += chunk
        if partial:
            yield bytes(partial)

    def holds_literal(self, text: bytes) -> bool:
        """Looks at a piece at a time, since no other thread runs during one `in`."""
        if len(text) > self.max_line:
            # The host must see a line that was cut, to say so.
            return True
        for start in range(0, len(text), CHUNK):
            self.answer.call.check()
            piece = text[start : start + CHUNK + self.overlap]
            if self.fold:
                piece = piece.lower()
            for literal in self.literals:
                if literal in piece:
                    return True
        return False

    def send_lines(self, blocks: "Iterator[bytes]") -> None:
        # `before` holds the context lines up to line `seen`. The last hit's context ends at `owed`.
        before: "list[bytes]" = []
        seen = sent = owed = 0
        context = self.context
        for block in blocks:
            count = block.count(b"\n") + 1
            if owed > seen or self.holds_literal(block):
                lines = before + block.split(b"\n")
                first, last = seen + 1 - len(before), seen + count
                spans = [(seen + 1, owed)]
                spans += [(hit - context, hit + context) for hit in self.hits(block, seen + 1)]
                for start, owed in spans:
                    for number in range(max(start, sent + 1), min(owed, last) + 1):
                        self.add(b"L", b"%d:%s\n" % (number, lines[number - first]))
                        sent = number
            if context:
                tail = block.rsplit(b"\n", context)[-context:]
                before = (before + [line[:MAX_CONTEXT_LINE] for line in tail])[-context:]
            seen += count

    def hits(self, block: bytes, first: int) -> "list[int]":
        """The numbers of the lines that hold a literal."""
        # Only the first line of a block can be longer than a chunk.
        head, _, rest = block.partition(b"\n")
        lines = (rest.lower() if self.fold else rest).split(b"\n")
        numbers = {first} if self.holds_literal(head) else set()
        for literal in self.literals:
            numbers.update([n for n, line in enumerate(lines, first + 1) if literal in line])
        return sorted(numbers)


@operation("scan")
def scan(call: Call) -> None:
    given, count = words(call), call.args["literals"]
    with Answer(call) as answer:
        scanner = Scanner(answer, given[:count])
        for index, path in enumerate(given[count:]):
            scanner.scan(index, path)
        answer.add(b"Z" + scanner.mark)
