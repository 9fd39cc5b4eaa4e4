"""`Session`: the methods of `AsyncSession`, without `await`."""

import functools
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from ._callbacks import Policy
from ._checkpoints import Checkpoint
from ._inbox import run_blocking
from ._process import AsyncProcess, Stream
from ._session import AsyncSession, Config, Path

P = ParamSpec("P")
R = TypeVar("R")
Self = TypeVar("Self", bound="Session")


class BlockingCore(AsyncSession):
    _blocking = True


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate["Session | Process", P], R]:
    @functools.wraps(method)
    def run(self: "Session | Process", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return run_blocking(method(self._core, *args, **kwargs))

    return run


class Process:
    """What `spawn` gives. It does what `AsyncProcess` does, and threads may share it."""

    def __init__(self, _core: AsyncProcess) -> None:
        self._core = _core
        self.pid: int = _core.pid

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[tuple[Stream, bytes]]:
        return iter(self.receive, None)

    @property
    def exit_code(self) -> int | None:
        """Its code, or minus the number of the signal that killed it. None until that is known."""
        return self._core.exit_code

    write = blocking(AsyncProcess.write)
    close_stdin = blocking(AsyncProcess.close_stdin)
    receive = blocking(AsyncProcess.receive)
    wait = blocking(AsyncProcess.wait)
    send_signal = blocking(AsyncProcess.send_signal)
    resize = blocking(AsyncProcess.resize)
    kill = blocking(AsyncProcess.kill)
    close = blocking(AsyncProcess.close)


class Session:
    """One agent's tools on one backend. Threads may share it, and Ctrl-C stops the work under way.

    It takes and does what `AsyncSession` does.
    """

    def __init__(
        self,
        config: Config = None,
        *,
        tools: Iterable[Callable[..., Any]] = (),
        policy: Policy | None = None,
        overrides: Mapping[str, Any] | None = None,
        defaults: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> None:
        self._wrap(
            BlockingCore(
                config,
                tools=tools,
                policy=policy,
                overrides=overrides,
                defaults=defaults,
                name=name,
            )
        )

    def _wrap(self, core: AsyncSession) -> None:
        self._core = core
        self.backend: str = core.backend
        self.targets: list[str] = core.targets
        self.instructions: str = core.instructions
        self.has_own_files: bool = core.has_own_files
        self.service: str | None = core.service
        self.lacks: str | None = core.lacks

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def events(self, timeout: float | None = None) -> Iterator[dict[str, Any]]:
        while event := run_blocking(self._core._channel.events.get(timeout)):
            yield event

    events.__doc__ = AsyncSession.events.__doc__

    def on(self, target: str) -> "Session":
        other = object.__new__(Session)
        other._wrap(self._core.on(target))
        return other

    on.__doc__ = AsyncSession.on.__doc__

    def fork(
        self,
        checkpoint: Checkpoint | str | None = None,
        *,
        overrides: Mapping[str, Any] | None = None,
    ) -> "Session":
        fork = object.__new__(Session)
        fork._wrap(run_blocking(self._core.fork(checkpoint, overrides=overrides)))
        return fork

    fork.__doc__ = AsyncSession.fork.__doc__

    def spawn(
        self,
        argv: Sequence[Path],
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        timeout: float | None = None,
        *,
        merge_stderr: bool = False,
        terminal: tuple[int, int] | None = None,
    ) -> Process:
        start = functools.partial(self._core.spawn, merge_stderr=merge_stderr, terminal=terminal)
        return Process(run_blocking(start(argv, cwd, env, user, timeout)))

    spawn.__doc__ = AsyncSession.spawn.__doc__

    close = blocking(AsyncSession.close)
    end = blocking(AsyncSession.end)
    close_target = blocking(AsyncSession.close_target)
    warm = blocking(AsyncSession.warm)
    destroy = blocking(AsyncSession.destroy)
    sandboxes = blocking(AsyncSession.sandboxes)
    tools = blocking(AsyncSession.tools)
    call = blocking(AsyncSession.call)
    exec = blocking(AsyncSession.exec)
    read_bytes = blocking(AsyncSession.read_bytes)
    write_bytes = blocking(AsyncSession.write_bytes)
    stat = blocking(AsyncSession.stat)
    list_dir = blocking(AsyncSession.list_dir)
    make_dir = blocking(AsyncSession.make_dir)
    remove = blocking(AsyncSession.remove)
    rename = blocking(AsyncSession.rename)
    set_owner = blocking(AsyncSession.set_owner)
    upload = blocking(AsyncSession.upload)
    download = blocking(AsyncSession.download)
    forward = blocking(AsyncSession.forward)
    set_egress = blocking(AsyncSession.set_egress)
    checkpoint = blocking(AsyncSession.checkpoint)
    checkpoints = blocking(AsyncSession.checkpoints)
    remove_checkpoint = blocking(AsyncSession.remove_checkpoint)
    diff = blocking(AsyncSession.diff)
    restore = blocking(AsyncSession.restore)
    undo = blocking(AsyncSession.undo)
    snapshot = blocking(AsyncSession.snapshot)
    snapshots = blocking(AsyncSession.snapshots)
    remove_snapshot = blocking(AsyncSession.remove_snapshot)
    workspaces = blocking(AsyncSession.workspaces)
    workspace = blocking(AsyncSession.workspace)
    workspace_diff = blocking(AsyncSession.workspace_diff)
    apply_workspace = blocking(AsyncSession.apply_workspace)
    discard_workspace = blocking(AsyncSession.discard_workspace)
