"""What sessions tell of their checkpoints."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any


@dataclass(frozen=True)
class Changes:
    """The first 20 paths that changed. A directory's ends with a slash.

    Attributes:
        more: How many more there are.
        uncertain: Set if errand knows of something besides the call that may have changed some.
    """

    added: list[str] = field(default_factory=list)
    modified: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    more: int = 0
    uncertain: str | None = None


@dataclass(frozen=True)
class Checkpoint:
    """The checkpointed paths and the shell's state, at one moment.

    Attributes:
        label: The one that it was given, or the call that it came before or after.
        changes: What changed during the call that it came after.
        left_out: What it does not hold, and why, for a person.
    """

    id: str
    time: datetime
    label: str
    changes: Changes
    left_out: list[str]


@dataclass(frozen=True)
class Restored:
    """What a restore or an undo did.

    Attributes:
        previous: The id of the checkpoint of the files as they were just before.
        kept: What it could not put back or remove, since a checkpoint leaves that out.
        undone: The call that an undo reverted.
    """

    changes: Changes
    previous: str
    kept: list[str]
    undone: str | None


def id_of(checkpoint: Checkpoint | str | None) -> str | None:
    return checkpoint.id if isinstance(checkpoint, Checkpoint) else checkpoint


def checkpoint_of(sent: dict[str, Any]) -> Checkpoint:
    time = datetime.fromisoformat(sent["time"].replace("Z", "+00:00"))
    changes = Changes(**sent.get("changes", {}))
    return Checkpoint(sent["id"], time, sent["label"], changes, sent.get("left_out", []))


def restored_of(sent: dict[str, Any]) -> Restored:
    changes = Changes(**sent["changes"])
    return Restored(changes, sent["previous"], sent.get("kept", []), sent.get("undone"))
