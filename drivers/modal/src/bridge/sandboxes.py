"""The life of errand's sandboxes at Modal.

A sandbox that no session uses ends at its idle timeout. So a session that leaves a persistent one
only takes a snapshot, and need not know whether it is the last.
"""

import contextlib
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import modal
from failures import CONFIG, Failure
from modal.exception import AlreadyExistsError, NotFoundError
from records import Record, Records

APP = "errand"

# The version of the tags' meaning.
FORMAT = {"errand.format": "1"}

DAY = 24 * 3600
SNAPSHOT_TIME = 300

# Reserve Modal's minimum: reservations are billed even when idle, and the settings are only limits.
LEAST_CPU = 0.125
LEAST_MEMORY = 128


@dataclass
class Plan:
    image: str
    cpu: float
    memory: int
    lifetime: int
    snapshot_seconds: float
    state_dir: str

    @property
    def limits(self) -> str:
        return f"{self.cpu:g} cores, {self.memory} MB"


class Opened(NamedTuple):
    sandbox: modal.Sandbox
    # What its owner should know of it.
    notices: list[str]
    # Whether it holds nothing from before.
    is_new: bool


async def running(id: str) -> modal.Sandbox | None:
    with contextlib.suppress(NotFoundError):
        sandbox = modal.Sandbox.from_id(id)
        if await sandbox.poll.aio() is None:
            return sandbox
    return None


async def named(name: str) -> modal.Sandbox | None:
    with contextlib.suppress(NotFoundError):
        sandbox = await modal.Sandbox.from_name.aio(APP, name)
        if await sandbox.poll.aio() is None:
            return sandbox
    return None


async def delete_snapshot(id: str) -> None:
    with contextlib.suppress(NotFoundError):
        await modal.Image.objects.delete.aio(id)


class Sandboxes:
    def __init__(self, plan: Plan, app: modal.App) -> None:
        self.plan = plan
        self.app = app
        self.records = Records(plan.state_dir, str(app.app_id))

    @classmethod
    async def of(cls, plan: dict[str, Any]) -> "Sandboxes":
        return cls(Plan(**plan), await modal.App.lookup.aio(APP, create_if_missing=True))

    async def open(self, name: str, persistent: bool) -> Opened:
        plan = self.plan
        if not persistent:
            return Opened(await self.create(name, Record(plan.image), persistent=False), [], True)
        async with self.records.lock(name):
            notices = []
            known = self.records.read(name)
            record = known or Record(plan.image)
            sandbox = await named(f"{name}-{record.key}")
            if sandbox is None:
                if record.unsaved:
                    since = "its last snapshot" if record.snapshot else "it was made"
                    notices.append(
                        f"the sandbox {name} ended before errand could save it: "
                        f"what changed since {since} is gone"
                    )
                if not record.snapshot:
                    record.image = plan.image
                elif record.snapshot not in record.bases:
                    record.bases.append(record.snapshot)
                record.limits = plan.limits
                # Written first, so that a bridge that dies now leaves a sandbox that can be found.
                self.records.write(name, record)
                try:
                    sandbox = await self.create(name, record, persistent=True)
                except Exception:
                    if known is None:
                        self.records.remove(name)
                    raise
            record.unsaved = True
            self.records.write(name, record)
        if record.image != plan.image:
            notices.append(
                f"the sandbox {name} keeps the image that it was made with ({record.image}): "
                "to use the new one, remove it and its data with `errand sandbox rm`"
            )
        if record.limits != plan.limits:
            notices.append(f"the sandbox {name} keeps its limits ({record.limits}) until it stops")
        return Opened(sandbox, notices, is_new=known is None)

    async def create(self, name: str, record: Record, persistent: bool) -> modal.Sandbox:
        plan = self.plan
        if record.snapshot or re.fullmatch(r"im-[0-9A-Za-z]{16,}", record.image):
            image = modal.Image.from_id(record.snapshot or record.image)
        else:
            # An entrypoint would be handed the command below, and might not run it.
            image = modal.Image.from_registry(record.image).entrypoint([])
        unique = f"{name}-{record.key}"
        tags = {**FORMAT, "errand.sandbox": name, "errand.image": record.image}
        if persistent:
            tags["errand.key"] = record.key
        try:
            return await modal.Sandbox.create.aio(
                *("sh", "-c", f"sleep {DAY} & wait"),
                app=self.app,
                name=unique,
                tags=tags,
                image=image,
                timeout=DAY,
                idle_timeout=plan.lifetime,
                cpu=(min(LEAST_CPU, plan.cpu), plan.cpu) if plan.cpu else None,
                memory=(min(LEAST_MEMORY, plan.memory), plan.memory) if plan.memory else None,
            )
        except AlreadyExistsError:
            # The name is unique to us, so this was the SDK's retry after a lost reply.
            if sandbox := await named(unique):
                return sandbox
            raise
        except NotFoundError as error:
            if not record.snapshot:
                raise Failure(CONFIG, f"{error}: check terminal.modal_image") from error
            why = f"Modal no longer has the snapshot {record.snapshot} of the sandbox {name}"
            remedy = "to start with no files, remove it and its data with `errand sandbox rm`"
            raise Failure(CONFIG, f"{why}: {remedy}") from error

    async def touch(self, name: str) -> None:
        """Marks the sandbox as unsaved again, in case another session has saved it meanwhile."""
        record = self.records.read(name)
        if record and not record.unsaved:
            async with self.records.lock(name):
                if record := self.records.read(name):
                    record.unsaved = True
                    self.records.write(name, record)

    async def save(self, name: str, id: str, leaving: bool) -> None:
        """Takes a snapshot, unless the sandbox has ended."""
        async with self.records.lock(name):
            record = self.records.read(name)
            if record and (sandbox := await running(id)):
                await self.snapshot(name, record, sandbox, leaving)

    async def snapshot(
        self, name: str, record: Record, sandbox: modal.Sandbox, leaving: bool
    ) -> None:
        image = await sandbox.snapshot_filesystem.aio(SNAPSHOT_TIME, ttl=None)
        previous = record.snapshot
        record.snapshot, record.unsaved = image.object_id, not leaving
        self.records.write(name, record)
        if previous and previous not in (record.snapshot, *record.bases):
            # The new snapshot is recorded, so failing to delete the old one is harmless.
            with contextlib.suppress(modal.Error):
                await delete_snapshot(previous)

    async def release(self, name: str, id: str, persistent: bool) -> None:
        if persistent:
            await self.save(name, id, leaving=True)
        elif sandbox := await running(id):
            await sandbox.terminate.aio()

    async def destroy(self, name: str, id: str, persistent: bool, with_data: bool) -> None:
        if not persistent:
            sandbox = await running(id)
            if sandbox and FORMAT.items() <= (await sandbox.get_tags.aio()).items():
                await sandbox.terminate.aio(wait=True)
            return
        if name not in self.records.names():
            raise Failure("not_found", f"there is no sandbox {name}")
        async with self.records.lock(name):
            if not (record := self.records.read(name)):
                return
            if sandbox := await named(f"{name}-{record.key}"):
                if not with_data:
                    await self.snapshot(name, record, sandbox, leaving=True)
                await sandbox.terminate.aio(wait=True)
            if with_data:
                for snapshot in dict.fromkeys([record.snapshot, *reversed(record.bases)]):
                    if snapshot:
                        await delete_snapshot(snapshot)
                self.records.remove(name)

    async def listing(self) -> list[dict[str, Any]]:
        """Every sandbox that ends with its session, and this host's persistent ones."""
        rows: dict[str, dict[str, Any]] = {}
        for name in self.records.names():
            if record := self.records.read(name):
                rows[record.key] = {
                    "id": record.snapshot or f"{name}-{record.key}",
                    "name": name,
                    "image": record.image,
                    "running": False,
                    "has_data": True,
                }
        async for sandbox in modal.Sandbox.list.aio(app_id=self.app.app_id, tags=FORMAT):
            tags = await sandbox.get_tags.aio()
            alive = {"id": sandbox.object_id, "running": True}
            if "errand.key" not in tags:
                name, image = tags.get("errand.sandbox", ""), tags.get("errand.image", "")
                rows[sandbox.object_id] = {**alive, "name": name, "image": image, "has_data": False}
            elif tags["errand.key"] in rows:
                rows[tags["errand.key"]].update(alive)
        return list(rows.values())
