"""`Session`: the methods of `AsyncSession`, without `await`."""

import functools
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar

from ._callbacks import Policy
from ._checkpoints import Checkpoint
from ._inbox import run_blocking
from ._session import AsyncSession, Config

P = ParamSpec("P")
R = TypeVar("R")
Self = TypeVar("Self", bound="Session")


class BlockingCore(AsyncSession):
    _blocking = True


def blocking(
    method: Callable[Concatenate[AsyncSession, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate["Session", P], R]:
    @functools.wraps(method)
    def run(self: "Session", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return run_blocking(method(self._core, *args, **kwargs))

    return run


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
    ) -> None:
        self._wrap(
            BlockingCore(config, tools=tools, policy=policy, overrides=overrides, defaults=defaults)
        )

    def _wrap(self, core: AsyncSession) -> None:
        self._core = core
        self.backend: str = core.backend
        self.targets: list[str] = core.targets
        self.instructions: str = core.instructions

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

    close = blocking(AsyncSession.close)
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
    workspaces = blocking(AsyncSession.workspaces)
    workspace = blocking(AsyncSession.workspace)
    workspace_diff = blocking(AsyncSession.workspace_diff)
    apply_workspace = blocking(AsyncSession.apply_workspace)
    discard_workspace = blocking(AsyncSession.discard_workspace)
