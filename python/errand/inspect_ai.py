"""errand as a sandbox of Inspect AI: `sandbox="errand"`, or `sandbox=("errand", "errand.yaml")`."""

import asyncio
import contextlib
import logging
import os
import posixpath
import tempfile
from collections.abc import Iterator
from typing import Any, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel

from . import AsyncSession, Error, ExecTimeout
from ._adapting import (
    CONFINED,
    FOR_EVALUATIONS,
    SHARED_BACKENDS,
    image_settings,
    remove_from_the_host,
    shell_code,
    text,
    unreachable_as,
)

__all__ = ["ErrandConfig", "ErrandSandbox"]

log = logging.getLogger(__name__)


class ErrandConfig(BaseModel, frozen=True, extra="forbid"):
    """A task's or a sample's `image`, on the backend of the config `file` or of the usual one."""

    file: str | None = None
    image: str | None = None


@sandboxenv(name="errand")
class ErrandSandbox(SandboxEnvironment):
    """One sample's throwaway sandbox. On a backend that has none, it is a new directory."""

    def __init__(self, session: AsyncSession, directory: str = "", project: str = "") -> None:
        super().__init__()
        self.session = session
        self._directory, self._project = directory, project

    @classmethod
    def config_files(cls) -> list[str]:
        return ["errand.yaml"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return ErrandConfig(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        return 2 * (os.cpu_count() or 1)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        async with open_session(config) as session:
            if session.backend in SHARED_BACKENDS:
                log.warning(
                    "errand: samples are not isolated. %s", session.instructions.split(". ")[0]
                )

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        session, directory, project = open_session(config), "", ""
        try:
            if session.backend == CONFINED:
                await session.close()
                project = tempfile.mkdtemp(prefix="errand-sample-")
                session = open_session(config, project)
            if session.backend in SHARED_BACKENDS:
                directory = f"/tmp/errand-sample-{os.urandom(8).hex()}"
                made = await session.exec(["mkdir", "-m", "700", directory])
                if made.exit_code:
                    raise SandboxUnavailableError(text(made.stderr))
            else:
                await session.stat(".")
        except BaseException:
            await session.close()
            if project:
                remove_from_the_host(project)
            raise
        return {"default": cls(session, directory, project)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            sandbox = environment.as_type(cls)
            async with sandbox.session as session:
                with contextlib.suppress(FileNotFoundError):
                    if sandbox._directory:
                        await session.remove(sandbox._directory)
            if sandbox._project:
                await asyncio.to_thread(remove_from_the_host, sandbox._project)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        most, directory = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE, self._path(cwd or ".")
        try:
            with translated(user):
                done = await self.session.exec(
                    cmd, directory, env, input, user, timeout or None, keep_last=most
                )
        except ExecTimeout as late:
            raise SandboxTimeoutError(
                str(late), text(late.stdout + late.stderr), reason="command"
            ) from None
        except (FileNotFoundError, NotADirectoryError) as missing:
            return ExecResult(False, 127, "", f"{missing.strerror}\n")
        stdout, stderr = text(done.stdout), text(done.stderr)
        if done.truncated:
            raise OutputLimitExceededError(
                SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, stdout + stderr
            )
        return ExecResult(done.exit_code == 0, shell_code(done), stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        data = contents.encode() if isinstance(contents, str) else contents
        with translated(user, file):
            await self.session.write_bytes(self._path(file), data, user=user)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...
    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...
    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        limits = SandboxEnvironmentLimits
        try:
            with translated(user, file):
                data = await self.session.read_bytes(
                    self._path(file), user=user, max_bytes=limits.MAX_READ_FILE_SIZE
                )
        except Error as why:
            if why.kind == "too_large":
                raise OutputLimitExceededError(limits.MAX_READ_FILE_SIZE_STR, None) from None
            raise
        return data.decode() if text else data

    def _path(self, path: str) -> str:
        return posixpath.join(self._directory, path)


def open_session(config: SandboxEnvironmentConfigType | None, project: str = "") -> AsyncSession:
    own = ErrandConfig(file=config) if config is None or isinstance(config, str) else config
    if not isinstance(own, ErrandConfig):
        raise TypeError("the errand sandbox takes the path of a config file, or an ErrandConfig")
    overrides = {"terminal.container_persistent": False, **image_settings(own.image)}
    if project:
        overrides["terminal.cwd"] = project
    return AsyncSession(own.file, overrides=overrides, defaults=FOR_EVALUATIONS)


@contextlib.contextmanager
def translated(user: str | None, file: str | None = None) -> Iterator[None]:
    """Raises what Inspect expects. It tells a model of an OSError's `filename`."""
    try:
        with unreachable_as(SandboxUnavailableError):
            yield
    except Error as why:
        if (
            user is not None
            and why.kind in ("unsupported", "invalid_argument")
            and user in str(why)
        ):
            raise SandboxUserUnsupportedError(str(why)) from why
        raise
    except OSError as why:
        if file:
            why.filename = file
        raise
