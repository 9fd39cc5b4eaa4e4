"""errand as a workspace of Pydantic AI: `Agent(model, capabilities=[ErrandWorkspace(config)])`."""

import asyncio
import contextlib
import os
import posixpath
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.workspaces import (
    CommandResult,
    FileEntry,
    WorkspaceCommand,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)

from . import AsyncSession, ExecTimeout, FileInfo
from ._adapting import (
    MAX_OUTPUT,
    SHARED_BACKENDS,
    remove_from_the_host,
    shell_code,
    text,
    unreachable_as,
    works_on_a_project,
)
from ._session import Config

__all__ = ["ErrandWorkspace", "ErrandWorkspaceBackend"]

PROVIDER = "errand"
# A ref may come from a message history, and must not be able to name any other sandbox or path.
ID = re.compile(r"workspace-[0-9a-f]{16}")
# Each workspace has a directory here, under its id. That is where it works if the backend has no
# sandboxes, and it is the project of a confined one. On the others it shows
# that the sandbox has not been replaced.
FORMAT_1 = "~/.errand/workspaces/1"


@dataclass
class ErrandWorkspace(AbstractCapability[Any]):
    """Gives each run a workspace on the backend of `config`, or the one that its ref names."""

    config: Config = None

    def get_workspace(
        self, ctx: RunContext[Any], *, ref: WorkspaceRef | None
    ) -> "ErrandWorkspaceBackend | None":
        is_ours = ref is None or ref.provider == PROVIDER
        return ErrandWorkspaceBackend(self.config, ref=ref) if is_ours else None


class ErrandWorkspaceBackend:
    """A persistent sandbox of its own. It outlives the run, until `destroy`."""

    def __init__(self, config: Config = None, *, ref: WorkspaceRef | None = None) -> None:
        if ref and not (ref.provider == PROVIDER and ID.fullmatch(ref.id)):
            raise ValueError(f"{ref} names no workspace of errand's")
        self._config, self._ref = config, ref
        self._id = ref.id if ref else f"workspace-{os.urandom(8).hex()}"
        self._mark = f"{FORMAT_1}/{self._id}"
        self._opening: asyncio.Task[tuple[AsyncSession, str]] | None = None

    @property
    def ref(self) -> WorkspaceRef | None:
        return self._ref

    async def destroy(self) -> None:
        """Removes the workspace and its files."""
        if self._opening:
            with contextlib.suppress(Exception):
                await (await self._opening)[0].close()
        async with await self._new_session() as session:
            if session.backend not in SHARED_BACKENDS:
                await session.destroy()
                if works_on_a_project(session):
                    await asyncio.to_thread(remove_from_the_host, os.path.expanduser(self._mark))
                return
            with contextlib.suppress(FileNotFoundError):
                await session.remove(self._mark)

    async def working_dir(self) -> str:
        async with self._entered() as (_, root):
            return root

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("give a string with shell=True, or a list of words without")
        argv = ["sh", "-c", command] if isinstance(command, str) else command
        async with self._entered() as (session, root):
            try:
                done = await session.exec(argv, root, env, timeout=timeout, keep_last=MAX_OUTPUT)
            except ExecTimeout as late:
                raise WorkspaceTimeoutError(
                    str(late), stdout=text(late.stdout), stderr=text(late.stderr)
                ) from None
            except (FileNotFoundError, PermissionError) as why:
                code = 127 if isinstance(why, FileNotFoundError) else 126
                return CommandResult(exit_code=code, stdout="", stderr=f"{why.strerror}\n")
            await self._check(session)
        if done.truncated:
            raise WorkspaceOutputLimitError(
                f"the output is over {MAX_OUTPUT} bytes", limit=MAX_OUTPUT
            )
        return CommandResult(
            exit_code=shell_code(done), stdout=text(done.stdout), stderr=text(done.stderr)
        )

    async def read_bytes(self, path: str) -> bytes:
        async with self._entered() as (session, _):
            return await session.read_bytes(path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        async with self._entered() as (session, _):
            await session.write_bytes(path, data)

    async def stat(self, path: str) -> FileEntry:
        async with self._entered() as (session, _):
            return entry(await session.stat(path))

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        async with self._entered() as (session, _):
            return list(map(entry, await session.list_dir(path)))

    async def make_dir(self, path: str) -> None:
        async with self._entered() as (session, _):
            await session.make_dir(path)

    async def exists(self, path: str) -> bool:
        try:
            return bool(await self.stat(path))
        except (FileNotFoundError, NotADirectoryError):
            return False

    async def remove(self, path: str) -> None:
        async with self._entered() as (session, root):
            parent, name = posixpath.split(path.rstrip("/") or "/")
            await session.stat(path, follow_symlinks=False)
            real = posixpath.normpath(posixpath.join(await real_directory(session, parent), name))
            if f"{root}/".startswith(real.rstrip("/") + "/"):
                raise ValueError(f"{path} is or holds the working directory, so it stays")
            await session.remove(real)

    async def move(self, src: str, dst: str) -> None:
        await self._transfer('mv -f "$1" "$2"', src, dst)

    async def copy(self, src: str, dst: str) -> None:
        beside = '"${2%/*}/.errand-$$"'
        await self._transfer(
            f'cp -RPp "$1" {beside} && mv -f {beside} "$2" || ! rm -rf {beside}', src, dst
        )

    async def _transfer(self, script: str, src: str, dst: str) -> None:
        await self.make_dir(posixpath.dirname(dst))
        done = await self.run(["sh", "-c", script, "sh", src, dst])
        if done.exit_code:
            raise OSError(done.stderr.strip())

    async def _new_session(self) -> AsyncSession:
        own = {"terminal.sandbox": self._id, "terminal.container_persistent": True}
        session = AsyncSession(self._config, overrides=own, defaults={"terminal.backend": "docker"})
        if not works_on_a_project(session):
            return session
        await session.close()
        project = os.path.expanduser(self._mark)
        if self._ref is None:
            os.makedirs(project, exist_ok=True)
        return AsyncSession(self._config, overrides={**own, "terminal.cwd": project})

    async def _open(self) -> tuple[AsyncSession, str]:
        session = await self._new_session()
        is_shared = session.backend in SHARED_BACKENDS
        if self._ref is None:
            await session.stat("/")
            self._ref = WorkspaceRef(provider=PROVIDER, id=self._id)
            await session.make_dir(self._mark)
        elif not is_shared and self._id not in await session.sandboxes():
            raise WorkspaceUnavailableError(f"the sandbox {self._id} is gone")
        await self._check(session)
        return session, await real_directory(session, self._mark if is_shared else ".")

    async def _check(self, session: AsyncSession) -> None:
        try:
            await session.stat(self._mark)
        except FileNotFoundError:
            raise WorkspaceUnavailableError(f"the workspace {self._id} is gone") from None

    @contextlib.asynccontextmanager
    async def _entered(self) -> AsyncIterator[tuple[AsyncSession, str]]:
        """The opening is one task, which no caller's cancellation stops halfway."""
        last = self._opening
        if last is None or (last.done() and (last.cancelled() or last.exception())):
            last = self._opening = asyncio.create_task(self._open())
        with unreachable_as(WorkspaceUnavailableError):
            session, root = last.result() if last.done() else await asyncio.shield(last)
            await self._check(session)
            yield session, root


async def real_directory(session: AsyncSession, path: str) -> str:
    return text((await session.exec(["sh", "-c", "pwd -P"], path)).stdout).removesuffix("\n")


def entry(info: FileInfo) -> FileEntry:
    size = info.size if info.kind == "file" else None
    return FileEntry(name=info.name, path=info.path, is_dir=info.kind == "directory", size=size)
