"""errand as a sandbox of the OpenAI Agents SDK:
`RunConfig(sandbox=SandboxRunConfig(client=ErrandSandboxClient(config)))`."""

import contextlib
import io
import itertools
import time
import uuid
from pathlib import Path
from typing import Literal

from agents.sandbox import Manifest
from agents.sandbox.errors import (
    ExecTimeoutError,
    ExecTransportError,
    WorkspaceArchiveReadError,
    WorkspaceArchiveWriteError,
    WorkspaceReadNotFoundError,
)
from agents.sandbox.session import (
    BaseSandboxClient,
    BaseSandboxClientOptions,
    BaseSandboxSession,
    SandboxSession,
    SandboxSessionState,
)
from agents.sandbox.session.pty_types import (
    PTY_PROCESSES_MAX,
    PtyExecUpdate,
    clamp_pty_yield_time_ms,
    resolve_pty_write_yield_time_ms,
    truncate_text_by_tokens,
)
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User
from agents.sandbox.util.tar_utils import validate_tar_bytes

from . import AsyncProcess, AsyncSession, Error, ExecTimeout, Forward
from ._adapting import (
    FOR_EVALUATIONS,
    MAX_OUTPUT,
    image_settings,
    need_own_files,
    shell_code,
    text,
)
from ._session import Config

__all__ = ["ErrandSandboxClient", "ErrandSandboxOptions", "ErrandSandboxState"]

TERMINAL = (24, 80)


class ErrandSandboxOptions(BaseSandboxClientOptions):
    """An `image` for whichever backend is configured, and the ports that may be reached."""

    type: Literal["errand"] = "errand"
    image: str | None = None
    exposed_ports: tuple[int, ...] = ()


class ErrandSandboxState(SandboxSessionState):
    """What a later run needs to resume. The sandbox is named after `session_id`."""

    type: Literal["errand"] = "errand"
    image: str | None = None


class ErrandSandboxClient(BaseSandboxClient[ErrandSandboxOptions | None]):
    """Gives each session a persistent sandbox on the backend of `config`, until it is deleted."""

    backend_id = "errand"
    supports_default_options = True

    def __init__(self, config: Config = None) -> None:
        self._config = config

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: ErrandSandboxOptions | None = None,
    ) -> SandboxSession:
        options, session_id = options or ErrandSandboxOptions(), uuid.uuid4()
        manifest = self._validate_manifest_for_create(manifest or Manifest())
        if any(grant.host_path for grant in manifest.extra_path_grants):
            raise ValueError("errand mounts no host_path: list it in its terminal.docker_volumes")
        state = ErrandSandboxState(
            session_id=session_id,
            manifest=manifest,
            snapshot=resolve_snapshot(snapshot, str(session_id)),
            image=options.image,
            exposed_ports=options.exposed_ports,
        )
        return self._wrap_session(ErrandSandboxSession(self._config, state))

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """If the sandbox has been deleted, the SDK fills a new one from its own snapshot."""
        if not isinstance(state, ErrandSandboxState):
            raise TypeError("that state is of another client's session")
        return self._wrap_session(ErrandSandboxSession(self._config, state))

    async def delete(self, session: SandboxSession) -> SandboxSession:
        inner = session._inner
        if not isinstance(inner, ErrandSandboxSession):
            raise TypeError("that session is another client's")
        await inner.shutdown()
        await inner.new_session().destroy()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, ErrandSandboxState)


class ErrandSandboxSession(BaseSandboxSession):
    state: ErrandSandboxState

    def __init__(self, config: Config, state: ErrandSandboxState) -> None:
        self.state, self._config = state, config
        self._name = f"agents-{state.session_id.hex}"
        self._session: AsyncSession | None = None
        self._variables: dict[str, str] = {}
        self._forwards: dict[int, Forward] = {}
        self._processes: dict[int, AsyncProcess] = {}
        self._process_ids = itertools.count(1000)

    def new_session(self) -> AsyncSession:
        own = {"terminal.sandbox": self._name, "terminal.container_persistent": True}
        overrides = own | image_settings(self.state.image)
        return AsyncSession(self._config, overrides=overrides, defaults=FOR_EVALUATIONS)

    @property
    def session(self) -> AsyncSession:
        if not self._session:
            raise Error("the sandbox session is not running: start it", "backend_unavailable")
        return self._session

    async def _ensure_backend_started(self) -> None:
        if not self._session:
            self._session = self.new_session()
            need_own_files(self._session, "the Agents SDK")
            exists = self._name in await self._session.sandboxes()
            self._set_start_state_preserved(exists)
            self.state.workspace_root_ready &= exists
        self._variables = await self.state.manifest.environment.resolve()
        await self.session.make_dir(self.state.manifest.root)

    async def _after_start_failed(self) -> None:
        await self._shutdown_backend()

    async def _shutdown_backend(self) -> None:
        session, self._session, self._forwards = self._session, None, {}
        if session:
            await session.close()

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        """A link must not lead out of the workspace."""
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def running(self) -> bool:
        with contextlib.suppress(Error):
            return bool(await self.session.stat("/"))
        return False

    async def exec(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
    ) -> ExecResult:
        """The SDK would change the user with `sudo`, which few images have."""
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        return await self._exec_internal(*argv, timeout=timeout, user=name_of(user))

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None, user: str | None = None
    ) -> ExecResult:
        place = (self.state.manifest.root, self._variables)
        try:
            done = await self.session.exec(
                command, *place, user=user, timeout=timeout or None, keep_last=4 * MAX_OUTPUT
            )
        except ExecTimeout as late:
            raise ExecTimeoutError(command=command, timeout_s=timeout, cause=late) from late
        except OSError as why:
            return ExecResult(stdout=b"", stderr=f"{why.strerror}\n".encode(), exit_code=127)
        except Error as why:
            raise ExecTransportError(command=command, cause=why, message=str(why)) from why
        remark = b"[errand: the start of the output was dropped]\n" if done.truncated else b""
        return ExecResult(
            stdout=done.stdout, stderr=remark + done.stderr, exit_code=shell_code(done)
        )

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        place = await self._validate_path_access(path)
        try:
            return io.BytesIO(await self.session.read_bytes(place, user=name_of(user)))
        except FileNotFoundError as why:
            raise WorkspaceReadNotFoundError(path=path, cause=why) from why
        except (OSError, Error) as why:
            raise WorkspaceArchiveReadError(path=path, cause=why) from why

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        place = await self._validate_path_access(path, for_write=True)
        try:
            await self.session.write_bytes(place, bytes_of(data), user=name_of(user))
        except (OSError, Error) as why:
            raise WorkspaceArchiveWriteError(path=path, cause=why) from why

    async def persist_workspace(self) -> io.IOBase:
        root = self.state.manifest.root
        skipped = [f"--exclude=./{it.as_posix()}" for it in self._persist_workspace_skip_relpaths()]
        done = await self.session.exec(["tar", *skipped, "-cf", "-", "."], root)
        if done.exit_code:
            raise WorkspaceArchiveReadError(path=Path(root), cause=Error(text(done.stderr)))
        return io.BytesIO(done.stdout)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        root, archive = self.state.manifest.root, bytes_of(data)
        validate_tar_bytes(archive)
        done = await self.session.exec(["tar", "-xf", "-"], root, input=archive)
        if done.exit_code:
            raise WorkspaceArchiveWriteError(path=Path(root), cause=Error(text(done.stderr)))

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        if port not in self._forwards:
            self._forwards[port] = await self.session.forward(port)
        return ExposedPortEndpoint(host="127.0.0.1", port=self._forwards[port].port)

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        if len(self._processes) >= PTY_PROCESSES_MAX:
            await self._processes.pop(next(iter(self._processes))).close()
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        place, size = (self.state.manifest.root, self._variables), TERMINAL if tty else None
        try:
            process = await self.session.spawn(
                argv, *place, name_of(user), merge_stderr=True, terminal=size
            )
        except (OSError, Error, ValueError) as why:
            raise ExecTransportError(command=command, cause=why, message=str(why)) from why
        if not tty:
            await process.close_stdin()
        self._processes[number := next(self._process_ids)] = process
        wait = clamp_pty_yield_time_ms(10_000 if yield_time_s is None else int(yield_time_s * 1000))
        return await self._collect(number, wait, max_output_tokens)

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        processes = self._processes
        process = self._resolve_pty_session_entry(pty_processes=processes, session_id=session_id)
        try:
            await process.write(chars)
        except BrokenPipeError:
            if process.exit_code is None:
                # The SDK's tool knows these words, and tells the model to ask for a terminal.
                raise RuntimeError("stdin is not available for this process") from None
        asked = 250 if yield_time_s is None else int(yield_time_s * 1000)
        wait = resolve_pty_write_yield_time_ms(yield_time_ms=asked, input_empty=not chars)
        return await self._collect(session_id, wait, max_output_tokens)

    async def _collect(self, number: int, wait_ms: int, max_tokens: int | None) -> PtyExecUpdate:
        """What a process prints until it ends, or until the time is up."""
        process, output, code = self._processes[number], bytearray(), None
        deadline = time.monotonic() + wait_ms / 1000
        with contextlib.suppress(TimeoutError):
            while code is None and len(output) < MAX_OUTPUT and time.monotonic() < deadline:
                if piece := await process.receive(deadline - time.monotonic()):
                    output += piece[1]
                else:
                    del self._processes[number]
                    code = await process.wait()
        shown, tokens = truncate_text_by_tokens(text(bytes(output)), max_tokens)
        return PtyExecUpdate(
            process_id=number if code is None else None,
            output=shown.encode(),
            exit_code=128 - code if code and code < 0 else code,
            original_token_count=tokens,
        )

    async def pty_terminate_all(self) -> None:
        while self._processes:
            await self._processes.popitem()[1].close()


def name_of(user: str | User | None) -> str | None:
    return user.name if isinstance(user, User) else user


def bytes_of(data: io.IOBase) -> bytes:
    content = data.read()
    return content.encode() if isinstance(content, str) else bytes(content)
