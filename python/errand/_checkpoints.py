"""What sessions tell of their checkpoints."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class Changes:
    """The first 20 paths that changed. A directory's ends with a slash.

    Attributes:
        more: How many more there are.
        uncertain: Set if errand knows of something besides the call that may have changed some.
        not_held: What changed and is in no checkpoint, such as a file in a cache.
    """

    added: list[str] = field(default_factory=list)
    modified: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    more: int = 0
    uncertain: str | None = None
    not_held: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Checkpoint:
    """The checkpointed paths and the shell's state, at one moment.

    Attributes:
        label: The one that it was given, `start`, or what it came before or after.
        changes: What changed in the step that it ends.
        left_out: What it does not hold, and why, for a person.
        session: The name of the session that took it, or else that session's id.
        cause: Set if it ends a step: `call`, `exec`, `owner`, `job`, `loss` or `between calls`.
    """

    id: str
    time: datetime
    label: str
    changes: Changes
    left_out: list[str]
    session: str | None = None
    cause: str | None = None


@dataclass(frozen=True)
class Restored:
    """What a restore or an undo did.

    Attributes:
        previous: The id of the checkpoint of the files as they were just before.
        kept: What it could not put back or remove, and why.
        undone: The call that an undo reverted.
        complete: Whether all that was to be reverted is back. If not, `kept` says what is not.
        passed: The later steps that it left alone, newest first.
        refs: What it did to git's refs.
    """

    changes: Changes
    previous: str
    kept: list[str]
    undone: str | None
    complete: bool = True
    passed: list[str] = field(default_factory=list)
    refs: list[str] = field(default_factory=list)


def id_of(checkpoint: Checkpoint | str | None) -> str | None:
    return checkpoint.id if isinstance(checkpoint, Checkpoint) else checkpoint


def time_of(sent: str) -> datetime:
    return datetime.fromisoformat(sent.replace("Z", "+00:00"))


def checkpoint_of(sent: dict[str, Any]) -> Checkpoint:
    time = time_of(sent["time"])
    changes = Changes(**sent.get("changes", {}))
    left_out, session, cause = sent.get("left_out", []), sent.get("session"), sent.get("cause")
    return Checkpoint(sent["id"], time, sent["label"], changes, left_out, session, cause)


def restored_of(sent: dict[str, Any]) -> Restored:
    return Restored(**{"kept": [], "undone": None, **sent, "changes": Changes(**sent["changes"])})


def paths_of(paths: Paths) -> list[str]:
    return [os.fspath(it) for it in ([paths] if isinstance(paths, (str, os.PathLike)) else paths)]
