"""What the host remembers of each persistent sandbox: above all, its latest snapshot."""

import asyncio
import contextlib
import fcntl
import json
import os
import secrets
from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from failures import CONFIG, Failure

VERSION = 1


@dataclass
class Record:
    # The image and limits that the sandbox was last started with.
    image: str
    limits: str = ""
    # Tells this host's sandbox from one of the same name that another host has at Modal.
    key: str = field(default_factory=lambda: secrets.token_hex(6))
    snapshot: str = ""
    # The snapshots that a sandbox was started from. Later ones may be layered on them.
    bases: list[str] = field(default_factory=list)
    # Whether a session may have changed files since the snapshot.
    unsaved: bool = False


class Records:
    """The records of one Modal app, and so of one account and environment."""

    def __init__(self, state_dir: str, app_id: str) -> None:
        self.directory = Path(state_dir, app_id)

    def names(self) -> list[str]:
        return sorted(path.stem for path in self.directory.glob("*.json"))

    def read(self, name: str) -> Record | None:
        path = self.path(name)
        try:
            fields = json.loads(path.read_bytes())
            if fields.pop("version") != VERSION:
                why = f"{path} is of another version of errand: upgrade errand"
                raise Failure(CONFIG, f"{why}, or choose another terminal.sandbox")
            record = Record(**fields)
            if any(type(fields[key]) is not type(like) for key, like in vars(Record("")).items()):
                raise ValueError("a value is of the wrong type")
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            why = f"{path} is damaged ({error}): restore it, or delete it to start with no files"
            raise Failure(CONFIG, why) from error
        return record

    def write(self, name: str, record: Record) -> None:
        """Replaces the record whole or not at all. The caller holds the name's lock."""
        draft = self.directory / f"{name}.draft"
        with draft.open("w") as file:
            json.dump({"version": VERSION, **asdict(record)}, file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path(name))
        # Sync the directory: the old snapshot is deleted next, so the rename must be durable.
        directory = os.open(self.directory, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)

    def remove(self, name: str) -> None:
        self.path(name).unlink(missing_ok=True)

    def path(self, name: str) -> Path:
        return self.directory / f"{name}.json"

    @contextlib.asynccontextmanager
    async def lock(self, name: str) -> AsyncIterator[None]:
        """Keeps every other bridge from starting, saving or removing this sandbox."""
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (self.directory / f"{name}.lock").open("w") as file:
            while True:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    await asyncio.sleep(0.05)
            yield
