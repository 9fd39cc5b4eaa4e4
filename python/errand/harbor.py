"""errand as an environment of Harbor: `harbor run -e errand.harbor:ErrandEnvironment`."""

import asyncio
import codecs
import json
import re
import tempfile
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.definition import (
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.models.trial.config import ResourceMode
from harbor.models.trial.paths import EnvironmentPaths

from . import AsyncSession, ExecTimeout, Session
from ._adapting import (
    FOR_TASKS,
    MAX_OUTPUT,
    image_settings,
    need_own_files,
    running_services,
    shell_code,
    text,
)

__all__ = ["ErrandEnvironment", "ErrandOptions"]

MAIN = "main"


class ErrandOptions(EnvironmentOptions):
    """`--ek config=FILE` names errand's config. By default it is the usual one."""

    config: str | None = None


class ErrandEnvironment(BaseEnvironment):
    """One trial's throwaway sandbox, or its Compose project."""

    options_model = ErrandOptions
    options: ErrandOptions
    # By name, the main one first.
    _services: dict[str, AsyncSession] | None = None

    @staticmethod
    def type() -> str:
        return "errand"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        """What the configured backend cannot do, errand refuses at the start."""
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv6_addresses=True,
            dynamic_network_policy=True,
            docker_compose=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True, memory_limit=True, fractional_cpus=True
        )

    @property
    def _compose_files(self) -> list[Path]:
        own = self.environment_dir.absolute() / "docker-compose.yaml"
        return [*filter(Path.exists, [own]), *self.extra_docker_compose_paths]

    @property
    def _uses_compose(self) -> bool:
        return bool(self._compose_files)

    def _validate_definition(self) -> None:
        if self._host_mounts:
            raise ValueError("errand takes no --mounts: list them in its terminal.docker_volumes")
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )

    async def start(self, force_build: bool) -> None:
        with tempfile.TemporaryDirectory(prefix="errand-trial-") as scratch:
            settings = self._settings(force_build, Path(scratch))
            session = await asyncio.to_thread(self._new_session, settings)
            try:
                need_own_files(session, "a task of Harbor's")
                self._services = await running_services(session)
            except BaseException:
                await session.close()
                raise
        logs = EnvironmentPaths.for_os(self.os)
        outputs = map(str, (logs.agent_dir, logs.verifier_dir, logs.artifacts_dir))
        await self._upload_environment_dir_after_start()
        await self.ensure_dirs([*outputs, *self._mount_targets(writable_only=True)])

    def _new_session(self, settings: dict[str, Any]) -> AsyncSession:
        file = self.options.config
        with Session(file, defaults=FOR_TASKS) as configured:
            # That backend has no network but through `egress`.
            is_offline = configured.backend == "confined"
        defaults = {**FOR_TASKS, "egress.allow": ["*"]} if is_offline else FOR_TASKS
        return AsyncSession(file, overrides=settings, defaults=defaults)

    def _settings(self, force_build: bool, scratch: Path) -> dict[str, Any]:
        directory, image = self.environment_dir.absolute(), self.task_env_config.docker_image
        if not should_use_prebuilt_docker_image(
            directory, docker_image=image, force_build=force_build
        ):
            image = None
        cpus = self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT)
        memory = self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT)
        settings: dict[str, Any] = {"terminal.container_persistent": False, "targets": None}
        policies = [self.network_policy, *self._phase_network_policies]
        if any(policy.network_mode != NetworkMode.PUBLIC for policy in policies):
            settings["egress.allow"] = allowed_by(self.network_policy)
            settings["egress.enforce"] = True
        if self._uses_compose:
            return settings | self._compose_settings(image, cpus, memory, scratch)
        limits = {"terminal.container_cpu": cpus, "terminal.container_memory": memory}
        settings |= {name: amount for name, amount in limits.items() if amount is not None}
        if variables := self._startup_env():
            settings |= {"terminal.docker_env": variables, "terminal.confined_env": variables}
        return settings | (image_settings(image) or {"terminal.docker_build": directory})

    def _compose_settings(
        self, image: str | None, cpus: float | None, memory: int | None, scratch: Path
    ) -> dict[str, Any]:
        """Harbor describes the main service in a file that the task's amends, and adds its
        variables in a last one."""
        directory, limits = self.environment_dir.absolute(), {}
        if cpus is not None:
            limits["cpus"] = str(cpus)
        if memory is not None:
            limits["mem_limit"] = f"{memory}m"
        source = {"image": image} if image else {"build": {"context": "${CONTEXT_DIR}"}}
        first = {**source, **limits, "command": ["sh", "-c", "sleep infinity"]}
        startup = self._startup_env()
        last = {"environment": {name: it.replace("$", "$$") for name, it in startup.items()}}
        for name, service in (("first", first), ("last", last)):
            (scratch / f"{name}.json").write_text(json.dumps({"services": {MAIN: service}}))
        infrastructure = {
            "CONTEXT_DIR": str(directory),
            "MAIN_IMAGE_NAME": re.sub(r"[^a-z0-9._-]", "-", f"hb__{self.environment_id}".lower()),
            "PREBUILT_IMAGE_NAME": image,
            "CPUS": self._effective_cpus,
            "MEMORY": self._effective_memory_mb and f"{self._effective_memory_mb}M",
        }
        variables = startup | {name: str(it) for name, it in infrastructure.items() if it}
        files = [scratch / "first.json", *self._compose_files, scratch / "last.json"]
        return {
            "terminal.docker_compose": files,
            "terminal.docker_compose_directory": directory,
            "terminal.docker_compose_service": MAIN,
            "terminal.docker_compose_env": variables,
        }

    async def stop(self, delete: bool) -> None:
        services, self._services = self._services, None
        if services:
            await next(iter(services.values())).close()

    def _on(self, service: str | None = None) -> AsyncSession:
        if not self._services:
            raise RuntimeError("the environment is not running: start it first")
        if self.is_main_service(service):
            return next(iter(self._services.values()))
        if service not in self._services:
            raise RuntimeError(f"there is no running service {service}")
        return self._services[service]

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        for service in (self._services or {}).values():
            await service.set_egress(allowed_by(network_policy))

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        where, who = cwd or self.task_env_config.workdir, self._resolve_user(user)
        argv = ["bash", "-c", command]
        return await self._run(self._on(), argv, where, self._merge_env(env), timeout_sec, who)

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        argv = ["sh", "-c", command]
        return await self._run(self._on(service), argv, cwd, env, timeout_sec, user)

    async def _run(
        self,
        session: AsyncSession,
        argv: list[str],
        cwd: str | None,
        env: dict[str, str] | None,
        timeout: int | None,
        user: str | int | None,
    ) -> ExecResult:
        """As `docker compose exec` does for Harbor, it gives both streams as stdout."""
        callback, decoder = (
            self._output_callback(),
            codecs.getincrementaldecoder("utf-8")("replace"),
        )

        async def pass_on(_: str, piece: bytes) -> None:
            if callback:
                await callback(decoder.decode(piece), "stdout")

        try:
            done = await session.exec(
                argv,
                cwd,
                env,
                user=None if user is None else str(user),
                timeout=timeout or None,
                merge_stderr=True,
                on_output=pass_on,
                keep_last=4 * MAX_OUTPUT,
            )
        except ExecTimeout:
            raise RuntimeError(f"Command timed out after {timeout} seconds") from None
        except (FileNotFoundError, NotADirectoryError) as missing:
            return ExecResult(stdout=f"{missing.strerror}\n", return_code=127)
        remark = "[errand: the start of the output was dropped]\n" if done.truncated else ""
        return ExecResult(stdout=remark + text(done.stdout) or None, return_code=shell_code(done))

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self._on().upload(source_path, target_path, user="root")

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._on().upload(f"{source_dir}/.", target_dir, user="root")

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        await self._on(service).download(source_path, target_path, user="root")

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self._on(service).download(f"{source_dir}/.", target_dir, user="root")

    async def stop_service(self, service: str) -> None:
        await self._on(service).close_target()


def allowed_by(policy: NetworkPolicy) -> list[str]:
    """The entries of `egress.allow` for a policy. Harbor's name no port."""
    if policy.network_mode == NetworkMode.PUBLIC:
        return ["*"]
    hosts = policy.allowed_hosts if policy.network_mode == NetworkMode.ALLOWLIST else []
    return [f"[{host}]" if ":" in host else host for host in hosts]
