"""What sessions tell of the copies of a project."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ._checkpoints import Changes, time_of


@dataclass(frozen=True)
class Withheld:
    """A change that stays in the copy. `path` starts at the top of the project."""

    path: str
    why: str


@dataclass(frozen=True)
class Workspace:
    """A private copy of a project, and the work that is in it.

    Attributes:
        name: The `terminal.sandbox` of its sessions.
        id: What names it from any directory.
        is_current: Whether the rest is of its files as they are, and not of their last checkpoint.
        changes: What an apply would change, with the protected files.
        branches: Its branches that have new commits.
        protected: The changes that come only if they are named or confirmed.
        left: The work that no apply brings.
    """

    name: str
    id: str
    project: str
    backend: str
    created: datetime
    in_use: bool
    is_current: bool
    changes: Changes
    branches: list[str]
    protected: list[Withheld]
    left: list[Withheld]

    @property
    def has_work(self) -> bool:
        """Whether to discard it would lose anything but caches."""
        return self.changes != Changes() or bool(self.branches or self.left)


@dataclass(frozen=True)
class Applied:
    """What an apply did.

    Attributes:
        complete: Whether all that was asked for has come, with no conflict.
        branches: The branches that it made or moved.
        conflicts: The files that now have markers of a conflict.
        protected: The changes that did not come, since they were neither named nor confirmed.
        left: The other work that did not come.
        warnings: What to look at before you check out or merge one of the branches.
        step: What to give to `undo`. None if it changed nothing.
        kept: Why the copy is still there. None if it has been removed.
    """

    complete: bool
    changes: Changes
    branches: list[str]
    conflicts: list[str]
    protected: list[Withheld]
    left: list[Withheld]
    warnings: list[str]
    step: str | None
    kept: str | None


def id_of_workspace(workspace: Workspace | str) -> str:
    return workspace.id if isinstance(workspace, Workspace) else workspace


def workspace_of(sent: dict[str, Any]) -> Workspace:
    return Workspace(**{**with_lists(sent), "created": time_of(sent["created"])})


def applied_of(sent: dict[str, Any]) -> Applied:
    return Applied(**with_lists(sent))


def with_lists(sent: dict[str, Any]) -> dict[str, Any]:
    withheld = {name: [Withheld(**it) for it in sent[name]] for name in ("protected", "left")}
    return {**sent, **withheld, "changes": Changes(**sent["changes"])}
