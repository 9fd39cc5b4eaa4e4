"""What sessions give and raise."""

import errno
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal


class Error(Exception):
    """A failure for which Python has no exception of its own.

    Attributes:
        kind: A stable word, such as `backend_lost`, `backend_unavailable` or `invalid_config`.
        may_have_started: Whether the work may have taken effect. If not, it is safe to try again.
    """

    def __init__(self, message: str, kind: str = "failed", may_have_started: bool = False) -> None:
        super().__init__(message)
        self.kind = kind
        self.may_have_started = may_have_started


class ExecTimeout(TimeoutError):
    """A program and all that it started were ended at its timeout. It holds the output so far."""

    def __init__(self, message: str, stdout: bytes = b"", stderr: bytes = b"") -> None:
        super().__init__(message)
        self.stdout = stdout
        self.stderr = stderr


class ToolError(Exception):
    """Raise it in a tool to give a result with this `error`, and `kind` as its `error_kind`."""

    def __init__(self, message: str, kind: str = "tool_failed") -> None:
        super().__init__(message)
        self.kind = kind


@dataclass(frozen=True)
class Image:
    """A PNG, JPEG, GIF or WebP. A result's have a `media_type`; a tool may return one without."""

    data: bytes = field(repr=False)
    media_type: str = ""


class Result(dict[str, Any]):
    """A tool's JSON object. A failure has `error` and `error_kind`.

    Attributes:
        compact: The same as plain text, which costs a model far fewer tokens.
        images: The pictures to hand to the model with it.
    """

    compact: str = ""
    images: Sequence[Image] = ()


@dataclass(frozen=True)
class Completed:
    """A program that has ended.

    Attributes:
        exit_code: Its code, or minus the number of the signal that killed it.
        truncated: Whether `keep_last` dropped the start of a stream.
    """

    exit_code: int
    stdout: bytes
    stderr: bytes
    truncated: bool = False


@dataclass(frozen=True)
class FileInfo:
    """What is at an absolute `path`: its size in bytes, its permission bits, and its time of last
    change in seconds since 1970.

    Attributes:
        uid: The id of its owner, and `gid` that of its group.
        link_target: The text of a symbolic link that was not followed.
    """

    path: str
    kind: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: int
    modified: int
    uid: int | None = None
    gid: int | None = None
    link_target: str | None = None

    @property
    def name(self) -> str:
        """The last part of the path."""
        return posixpath.basename(self.path)


@dataclass(frozen=True)
class Copied:
    """The totals of a copy. `skipped` counts FIFOs, sockets and devices."""

    files: int
    bytes: int
    skipped: int


@dataclass(frozen=True)
class Snapshot:
    """The whole filesystem and the shell state of a sandbox, as they were at one moment.

    Attributes:
        time: When it was taken, in seconds since 1970.
        sandbox: The `terminal.sandbox` that it was taken of.
    """

    id: str
    time: float
    label: str
    sandbox: str


@dataclass(frozen=True)
class CallRequest:
    """A call that is about to run, as a policy sees it.

    Attributes:
        arguments: With the types that the tool will see.
        id: What `call` was given, or a new one. A script's call has its script's id, a dot and
            a number.
        cwd: The directory on the backend in which it works. It is None if the backend is not
            open, and cannot be or need not be for this tool.
        target: The target that it acts on. A call that involves several, as `copy_files` does, is
            put to the policy once for each.
    """

    tool: str
    arguments: Mapping[str, Any]
    from_script: bool
    id: str
    cwd: str | None
    target: str = "default"


ERRNOS = {
    "not_found": errno.ENOENT,
    "permission_denied": errno.EACCES,
    "read_only": errno.EROFS,
    "is_directory": errno.EISDIR,
    "not_directory": errno.ENOTDIR,
    "not_regular_file": errno.EINVAL,
    "already_exists": errno.EEXIST,
    "no_space": errno.ENOSPC,
}


def exception(kind: str, message: str, may_have_started: bool = False) -> Exception:
    """Python's own exception for a kind of failure, if it has one."""
    if kind in ERRNOS:
        return OSError(ERRNOS[kind], message)
    return Error(message, kind, may_have_started)
