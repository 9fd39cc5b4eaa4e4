"""errand as a sandbox of Inspect AI: `sandbox="errand"`, or with a file, as in
`sandbox=("errand", "errand.yaml")`. That may be errand's config, a Dockerfile or a Compose file."""

import asyncio
import contextlib
import json
import logging
import os
import posixpath
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, overload

from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    is_compose_yaml,
    is_dockerfile,
    sandboxenv,
)
from pydantic import BaseModel

from . import AsyncSession, Error, ExecTimeout
from ._adapting import (
    FOR_EVALUATIONS,
    FOR_TASKS,
    SHARED_BACKENDS,
    image_settings,
    need_own_files,
    remove_from_the_host,
    running_services,
    shell_code,
    text,
    unreachable_as,
    works_on_a_project,
)

__all__ = ["ErrandConfig", "ErrandSandbox"]

log = logging.getLogger(__name__)

# Inspect makes a tool error of a ValueError with these words.
NUL = "embedded null byte"
OWN_FILE = "errand.yaml"
COMPOSE_FILES = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"]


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
        return [*COMPOSE_FILES, "Dockerfile", OWN_FILE]

    @classmethod
    def is_docker_compatible(cls) -> bool:
        return True

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return ComposeConfig(**config) if "services" in config else ErrandConfig(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        return 2 * (os.cpu_count() or 1)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        if is_for_docker(config):
            return
        async with open_session(config) as session:
            if session.backend in SHARED_BACKENDS:
                log.warning(
                    "errand: samples are not isolated. %s", session.instructions.split(". ")[0]
                )

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if is_for_docker(config):
            return await cls._run_as_written(config, metadata)
        session, directory, project = open_session(config), "", ""
        try:
            if isinstance(config, ErrandConfig) and config.image:
                need_own_files(session, "a sample with an image")
            if works_on_a_project(session):
                await session.close()
                project = tempfile.mkdtemp(prefix="errand-sample-")
                session = open_session(config, project)
            if session.backend in SHARED_BACKENDS:
                directory = f"/tmp/errand-sample-{os.urandom(8).hex()}"
                made = await session.exec(["mkdir", "-m", "700", directory])
                if made.exit_code:
                    raise SandboxUnavailableError(text(made.stderr))
            else:
                services = await running_services(session)
                return {name: cls(it, "", project) for name, it in services.items()}
        except BaseException:
            await session.close()
            if project:
                remove_from_the_host(project)
            raise
        return {"default": cls(session, directory)}

    @classmethod
    async def _run_as_written(
        cls, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        # Compose reads its files again when it starts the project.
        with tempfile.TemporaryDirectory(prefix="errand-sample-") as scratch:
            settings = task_settings(config, metadata, Path(scratch))
            beside = Path(config).with_name(OWN_FILE) if isinstance(config, str) else Path(OWN_FILE)
            session = AsyncSession(
                beside if beside.is_file() else None,
                overrides={"terminal.container_persistent": False, "targets": None, **settings},
                defaults=FOR_TASKS,
            )
            try:
                return {name: cls(it) for name, it in (await running_services(session)).items()}
            except BaseException:
                await session.close()
                raise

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
        if any("\0" in word for word in [*cmd, *(env or {}), *(env or {}).values(), user or ""]):
            raise ValueError(NUL)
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
        if "\0" in path:
            raise ValueError(NUL)
        return posixpath.join(self._directory, path)


def is_for_docker(config: SandboxEnvironmentConfigType | None) -> bool:
    if isinstance(config, str):
        return is_dockerfile(config) or is_compose_yaml(config)
    return isinstance(config, ComposeConfig)


def task_settings(
    config: SandboxEnvironmentConfigType | None, metadata: dict[str, str], scratch: Path
) -> dict[str, Any]:
    """The settings that do with a Dockerfile or a Compose file what Inspect's own sandbox does."""
    if isinstance(config, ComposeConfig):
        file = scratch / "compose.json"
        file.write_text(
            json.dumps(config.model_dump(mode="json", by_alias=True, exclude_none=True))
        )
        return {"terminal.docker_compose": [file], "terminal.docker_compose_directory": Path.cwd()}
    file = Path(str(config)).absolute()
    if is_dockerfile(str(file)):
        return {"terminal.docker_build": file, "terminal.docker_network": False}
    named = {f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": it for key, it in metadata.items()}
    written = file.read_text(errors="replace")
    variables = {name: str(value) for name, value in named.items() if name in written}
    return {"terminal.docker_compose": [file], "terminal.docker_compose_env": variables}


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
