"""`AsyncSession`, which holds the logic of `Session` too."""

import copy
import inspect
import json
import logging
import math
import os
import posixpath
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar, cast

from ._callbacks import Callbacks, Policy
from ._channel import Channel
from ._checkpoints import Checkpoint, Paths, Restored, checkpoint_of, id_of, paths_of, restored_of
from ._exchange import Exchange, OnOutput
from ._forward import Forward, open_forward
from ._hints import to_json
from ._inbox import run_blocking
from ._link import Frame, Kind
from ._tools import Tool
from ._types import Completed, Copied, Error, ExecTimeout, FileInfo, Image, Result, exception
from ._workspaces import Applied, Workspace, applied_of, id_of_workspace, workspace_of

Path = str | os.PathLike[str]
Config = Mapping[str, Any] | Path | None
Self = TypeVar("Self", bound="AsyncSession")

# The most bytes of a stream or a file that are held, unless the caller says otherwise.
MAX_BYTES = 1 << 30

log = logging.getLogger("errand")
ARGUMENTS = json.JSONEncoder(default=to_json)


class AsyncSession:
    """One agent's tools on one backend, for asyncio. Calls may run in parallel.

    Making one checks the config, and the first call that needs the backend opens it. Cancelling a
    task stops its work. Paths are the backend's: `~` is its home, and a relative path starts at the
    directory of the `terminal` tool. `user` is `NAME` or `UID`, with an optional `:GID`.

    Args:
        config: The sections of a config file as a dict, or the path of one. By default it is the
            file that the errand command finds.
        tools: Your own tools, or functions to make tools of.
        policy: Sees each call before it runs, a script's too. It returns None or True to allow it,
            and a reason or False to refuse it. It may be async. If it raises, the call is refused.
        overrides: Settings that beat the config's, such as `{"terminal.timeout": 60}`.
        defaults: Settings that apply where the config has none.

    Attributes:
        backend: The value of `terminal.backend`.
        targets: The names that `on` takes: "default", and those in the config's `targets`.
        instructions: What to tell a model of where its commands run.
    """

    _blocking = False

    def __init__(
        self,
        config: Config = None,
        *,
        tools: Iterable[Callable[..., Any]] = (),
        policy: Policy | None = None,
        overrides: Mapping[str, Any] | None = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        own = [tool if isinstance(tool, Tool) else Tool(tool) for tool in tools]
        options = {
            "config": dict(config) if isinstance(config, Mapping) else config and os.fspath(config),
            "overrides": dict(overrides or {}),
            "defaults": dict(defaults or {}),
            "tools": [tool._definition() for tool in own],
            "has_policy": policy is not None,
        }
        self._callbacks = Callbacks(own, policy)
        run_blocking(self._open(Channel(options, self._callbacks, self._blocking)))

    async def _open(self, channel: Channel) -> None:
        self._channel = channel
        weakref.finalize(self, channel.cancel)
        about = await channel.opened.get() or channel.outcome().json
        self._backends: dict[str, str] = about["targets"]
        self._target, self._keeps_open = "default", cast("AsyncSession | None", None)
        self.backend: str = self._backends[self._target]
        self.targets: list[str] = list(self._backends)
        self.instructions: str = about["instructions"]
        for warning in about["warnings"]:
            log.warning("%s", warning.removeprefix("--set: "))
        self._cancelled: deque[Exchange] = deque(maxlen=128)

    async def __aenter__(self: Self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def on(self, target: str) -> "AsyncSession":
        """The same session, whose methods, and whose calls with no `on`, act on this target.
        Closing it closes the whole session."""
        if target not in self._backends:
            raise ValueError(f"there is no target {target!r}: use one of {', '.join(self.targets)}")
        other = copy.copy(self)
        other._target, other._keeps_open, other.backend = target, self, self._backends[target]
        return other

    async def close(self) -> None:
        """Interrupts calls, ends jobs, and lets go of the sandbox. What is persistent stays."""
        channel = self._channel
        if channel.last is None and not channel.link.why_gone:
            await channel.stop(wait=None)
            channel.outcome()

    async def warm(self) -> None:
        """Begins to open the backend, and returns at once, so that it starts while the model
        thinks. If that fails, the first call tries again and tells why."""
        await self._request({"warm": {}})

    async def destroy(self) -> None:
        """Closes the session, and removes the sandbox named in `terminal.sandbox`, data and all."""
        await self._request({"destroy": {}})
        await self.close()

    async def sandboxes(self) -> list[str]:
        """The names of the sandboxes that errand has made on this backend. It opens none."""
        return sorted(set((await self._request({"sandboxes": {}})).json))

    async def tools(
        self, format: Literal["openai", "anthropic", "mcp"] = "openai", *, strict: bool = False
    ) -> list[dict[str, Any]]:
        """The tools' schemas, as that API takes them. `strict` is for OpenAI's strict mode."""
        if format not in ("openai", "anthropic", "mcp") or (strict and format != "openai"):
            raise ValueError("format is openai, anthropic or mcp, and only openai can be strict")
        return list((await self._request({"tools": [format, strict]})).json)

    async def call(
        self,
        tool: str,
        arguments: Mapping[str, Any] | str | None = None,
        *,
        id: str | None = None,
        on_output: OnOutput | None = None,
        stop_when: Callable[[], object] | None = None,
    ) -> Result:
        """Calls a tool. Every failure is a result, fit to hand to the model.

        Args:
            arguments: A dict, or the JSON text that the model wrote.
            id: For the policy to see, such as the model's id of the call.
            on_output: Gets "stdout" or "stderr" and each piece of a command's or a script's output
                as it comes, uncut. A slow one slows the process.
            stop_when: Is asked 20 times a second. Once it is true the call is interrupted, and
                still gives a result, with the output so far.
        """
        if not isinstance(arguments, str):
            arguments = ARGUMENTS.encode(arguments)
        exchange = Exchange(self._channel.link, self._blocking)
        call_id = id or f"call_{exchange.id}"
        untold = self._untold() if self._cancelled else ((), ())
        options = (tool, call_id, on_output is not None, *untold)
        request = {"in": (self._channel.id, self._target, {"call": options})}
        data = arguments.encode(errors="backslashreplace")
        self._callbacks.enter(call_id, self._blocking)
        try:
            reply = await exchange.run(request, data, None, on_output, stop_when)
        except BaseException as why:
            if isinstance(why, Error) and (
                exchange.last is None or exchange.last.kind == Kind.FAILURE
            ):
                failure = Result(error=str(why), error_kind=why.kind)
                failure.compact = f"[error {why.kind}: {why}]"
                return failure
            self._cancelled.append(exchange)
            raise
        finally:
            self._callbacks.leave(call_id)
        result, start, images = Result(reply.json[0]), 0, []
        for media_type, size in reply.json[1]:
            images.append(Image(reply.data[start : (start := start + size)], media_type))
        result.images, result.compact = images, reply.data[start:].decode()
        return result

    def _untold(self) -> tuple[list[str], list[Any]]:
        """The notices and the job events in results that came after their callers had gone."""
        notices, notifications = [], []
        for exchange in list(self._cancelled):
            if exchange.last is None:
                continue
            try:
                self._cancelled.remove(exchange)
            except ValueError:  # Another thread has taken it.
                continue
            result = exchange.last.json[0] if exchange.last.kind == Kind.REPLY else {}
            notices += [result["notice"]] if "notice" in result else []
            notifications += result.get("notifications", [])
        return notices, notifications

    async def events(self, timeout: float | None = None) -> AsyncIterator[dict[str, Any]]:
        """The jobs' events, each once, of which the last 128 wait to be read. The next result's
        `notifications` has them too. It ends with the session, or after `timeout` seconds with
        none."""
        while event := await self._channel.events.get(timeout):
            yield event

    async def exec(
        self,
        argv: Sequence[Path],
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        input: bytes | str | None = None,
        user: str | None = None,
        timeout: float | None = None,
        *,
        merge_stderr: bool = False,
        on_output: OnOutput | None = None,
        keep_last: int | None = None,
    ) -> Completed:
        """Runs a program, with no shell and no policy, and gives its exact output.

        It gets the directory and the variables that a `terminal` command would get, under `cwd`
        and `env`. A program that is missing raises FileNotFoundError, and a directory that is
        missing NotADirectoryError.

        Args:
            timeout: After this many seconds its whole tree is ended, and `ExecTimeout` is raised.
            merge_stderr: Whether stderr goes to stdout, in the order written.
            on_output: As for `call`.
            keep_last: Keeps only this many last bytes of each stream. Without it, a stream of over
                1 GiB ends the program, and raises `Error`.
        """
        if isinstance(argv, (str, bytes)):
            raise TypeError('argv is a list of words: for a command line, give ["sh", "-c", line]')
        if timeout is not None and not 0 < timeout < math.inf:
            raise ValueError("timeout is a number of seconds above 0, or None")
        streams = {"stdout": bytearray(), "stderr": bytearray()}
        truncated = False

        async def collect(name: str, piece: bytes) -> None:
            nonlocal truncated
            held = streams[name]
            held += piece
            if keep_last is not None and len(held) > keep_last:
                del held[: len(held) - keep_last]
                truncated = True
            elif keep_last is None and len(held) > MAX_BYTES:
                raise Error("the program wrote over 1 GiB: set keep_last", "too_large", True)
            if on_output and inspect.isawaitable(taking := on_output(name, piece)):
                await taking

        program = {
            "argv": list(argv),
            "cwd": cwd,
            "env": dict(env or {}),
            "has_input": input is not None,
            "merge_stderr": merge_stderr,
            "timeout": timeout,
        }
        data = input.encode() if isinstance(input, str) else input
        end = (await self._request({"exec": [user, program]}, data, collect)).json
        stdout, stderr = bytes(streams["stdout"]), bytes(streams["stderr"])
        if end["timed_out"]:
            raise ExecTimeout(
                f"the program was ended at its timeout of {timeout} s", stdout, stderr
            )
        return Completed(end["exit_code"], stdout, stderr, truncated)

    async def read_bytes(
        self, path: Path, *, user: str | None = None, max_bytes: int = MAX_BYTES
    ) -> bytes:
        """A regular file's content. Past `max_bytes` it raises `Error`, of the kind `too_large`."""
        pieces: list[bytes] = []
        request = {"file": [user, path, {"read": {"max_bytes": max_bytes}}]}
        await self._request(request, on_output=lambda _, piece: pieces.append(piece))
        if sum(map(len, pieces)) > max_bytes:
            raise Error(f"{path} has over {max_bytes} bytes: raise max_bytes", "too_large")
        return b"".join(pieces)

    async def write_bytes(self, path: Path, data: bytes, *, user: str | None = None) -> None:
        """Replaces a file's content, whole or not at all, and makes its directories. A file that
        exists keeps its mode, its owner and its links."""
        action = {"write": {"length": memoryview(data).nbytes}}
        await self._request({"file": [user, path, action]}, data)

    async def stat(
        self, path: Path, *, user: str | None = None, follow_symlinks: bool = True
    ) -> FileInfo:
        """Describes what is at `path`. `stat(".").path` is the session's directory."""
        return FileInfo(**await self._file(user, path, "stat", follow=follow_symlinks))

    async def list_dir(self, path: Path = ".", *, user: str | None = None) -> list[FileInfo]:
        """The entries of a directory, up to 20,000, by name. Links are followed unless broken."""
        return [FileInfo(**entry) for entry in await self._file(user, path, "list")]

    async def make_dir(self, path: Path, *, user: str | None = None) -> None:
        """Makes a directory and its parents, unless it exists."""
        await self._change(["mkdir", "-p"], path, user)

    async def remove(self, path: Path, *, user: str | None = None) -> None:
        """Removes a file, a link, or a directory and all that it holds."""
        if posixpath.basename(os.fspath(path).rstrip("/")) in ("", ".", "..", "~"):
            raise ValueError(f"{path!r} is refused: give the name of what is to be removed")
        found = await self.stat(path, user=user, follow_symlinks=False)
        await self._change(["rm", "-rf"], found.path, user)

    async def upload(self, src: Path, dst: Path, *, user: str | None = None) -> Copied:
        """Copies a file or a tree from this machine, with its modes and links, as `cp -R` does:
        into `dst` if that is a directory or ends with a slash. `src/.` is what `src` holds."""
        return Copied(**await self._file(user, dst, "upload", host=on_the_host(src)))

    async def download(self, src: Path, dst: Path, *, user: str | None = None) -> Copied:
        """The same, to this machine. The backend cannot make it write outside `dst`."""
        return Copied(**await self._file(user, src, "download", host=on_the_host(dst)))

    async def forward(self, port: int) -> Forward:
        """Opens a port on this machine's loopback that leads to `port` on the backend's, even if
        the sandbox has no network. The server there may start later."""
        exchange = Exchange(self._channel.link, self._blocking)
        return await open_forward(exchange, (self._channel.id, self._target), port)

    async def set_egress(self, allow: Iterable[str]) -> None:
        """Replaces `egress.allow` for the rest of the session. A connection that it no longer
        allows ends at once, and the model is told. The hosts of secrets stay allowed."""
        await self._request({"set_egress": [allow] if isinstance(allow, str) else list(allow)})

    async def checkpoint(self, label: str = "") -> Checkpoint:
        """Takes a checkpoint. With a label it stays until it is removed, and with none it is pruned
        in time. This and the next six need `checkpoints.enabled`."""
        return checkpoint_of((await self._request({"checkpoint": label})).json)

    async def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints of these paths, newest first: those of other sessions and forks too."""
        return list(map(checkpoint_of, (await self._request({"checkpoints": {}})).json))

    async def remove_checkpoint(self, checkpoint: Checkpoint | str) -> None:
        """Removes a checkpoint, even one that would stay."""
        await self._request({"remove_checkpoint": id_of(checkpoint)})

    async def diff(
        self,
        since: Checkpoint | str | None = None,
        to: Checkpoint | str | None = None,
        *,
        paths: Paths = (),
        stat: bool = False,
    ) -> str:
        """A patch that `git apply` takes: from one checkpoint to another, or to the files as they
        are. With neither, it is that of the call which `undo` would revert. `"start"` is the
        session's first checkpoint. With `stat`, each file gets a line in place of its patch."""
        request = {"diff": [id_of(since), id_of(to), paths_of(paths), stat]}
        return str((await self._request(request)).json)

    async def restore(self, checkpoint: Checkpoint | str, *, paths: Paths = ()) -> Restored:
        """Returns the files, or only `paths`, to a checkpoint, after taking one of them as they
        are. The result's `complete` says whether all is back."""
        request = {"restore": [id_of(checkpoint), paths_of(paths)]}
        return restored_of((await self._request(request)).json)

    async def undo(self, step: Checkpoint | str | None = None) -> Restored:
        """Reverts the step that a checkpoint ends, or else this session's newest call or `exec`
        that changed files, and keeps what has changed since. If one file has both kinds of change,
        it does nothing, and raises `Error` of the kind `changed`."""
        return restored_of((await self._request({"undo": id_of(step)})).json)

    async def workspaces(self, *, all_projects: bool = False) -> list[Workspace]:
        """The copies of this project, oldest first. A session with `terminal.workspace: copy`
        makes one at its first call, and any session in the project has this and the next four."""
        return list(map(workspace_of, (await self._request({"workspaces": all_projects})).json))

    async def workspace(self, workspace: Workspace | str) -> Workspace:
        """One copy as it is now, by its name or its id. It may open the copy's sandbox."""
        return workspace_of((await self._request({"workspace": id_of_workspace(workspace)})).json)

    async def workspace_diff(
        self, workspace: Workspace | str, *, paths: Paths = (), stat: bool = False
    ) -> str:
        """A patch of a copy's work. Comments at its top name the new commits, the protected files,
        and what no apply brings. With `stat`, each file gets a line in place of its patch."""
        request = {"workspace_diff": [id_of_workspace(workspace), paths_of(paths), stat]}
        return str((await self._request(request)).json)

    async def apply_workspace(
        self,
        workspace: Workspace | str,
        *,
        paths: Paths = (),
        confirmed: Paths = (),
        markers: bool = False,
    ) -> Applied:
        """Merges a copy's work into the project as that is now, and brings its commits as a
        branch. `undo` takes that back. The copy goes once all has come and no session uses it.

        Args:
            paths: Only these, and no commits. To name a protected file confirms it.
            confirmed: The paths of the protected files that may come too.
            markers: Whether a conflict is written between markers. If not, it raises `Error` of
                the kind `changed`, and nothing is changed.
        """
        options = {"paths": paths_of(paths), "confirmed": paths_of(confirmed), "markers": markers}
        request = {"apply_workspace": [id_of_workspace(workspace), options]}
        return applied_of((await self._request(request)).json)

    async def discard_workspace(self, workspace: Workspace | str) -> None:
        """Removes a copy and its work for good. It fails while a session uses that, even this."""
        await self._request({"discard_workspace": id_of_workspace(workspace)})

    async def fork(
        self,
        checkpoint: Checkpoint | str | None = None,
        *,
        overrides: Mapping[str, Any] | None = None,
    ) -> "AsyncSession":
        """Opens a session in a throwaway sandbox, with the files and the shell state of a
        checkpoint, or of now, and with this session's tools and policy. Close it as any other.

        It needs a container backend with no mount on the checkpointed paths, which `overrides` may
        choose. This session can `restore` the fork's checkpoints.
        """
        own = self._channel
        start = [own.id, self._target, id_of(checkpoint or await self.checkpoint())]
        settings = {"config": None, "overrides": dict(overrides or {}), "defaults": {}}
        callbacks = Callbacks(list(self._callbacks.tools.values()), self._callbacks.policy)
        options = {**own.options, **settings, "fork": start}
        channel = Channel(options, callbacks, self._blocking, own.link)
        fork = object.__new__(type(self))
        fork._callbacks = callbacks
        try:
            await fork._open(channel)
        except BaseException:
            channel.cancel()
            raise
        return fork

    async def _change(self, words: list[str], path: Path, user: str | None) -> None:
        absolute = await self._file(user, path, "resolve")
        done = await self.exec([*words, absolute], cwd="/", env={"LC_ALL": "C"}, user=user)
        if done.exit_code:
            said = done.stderr.decode(errors="replace").strip()
            kinds = [kind for kind, ending in ENDINGS.items() if said.endswith(ending)]
            raise exception(kinds[0] if kinds else "failed", said[-2000:], True)

    async def _file(self, user: str | None, path: Path, action: str, **options: object) -> Any:
        return (await self._request({"file": [user, path, {action: options}]})).json

    async def _request(
        self, work: object, input: bytes | None = None, on_output: OnOutput | None = None
    ) -> Frame:
        view = None if input is None else memoryview(input).cast("B")
        exchange = Exchange(self._channel.link, self._blocking)
        return await exchange.run(
            {"in": [self._channel.id, self._target, work]}, b"", view, on_output
        )


# How the message of `mkdir` or `rm` ends, for each kind of failure.
ENDINGS: dict[str, str | tuple[str, ...]] = {
    "not_directory": "Not a directory",
    "already_exists": "File exists",
    "permission_denied": ("Permission denied", "Operation not permitted"),
    "read_only": "Read-only file system",
    "no_space": "No space left on device",
}


def on_the_host(path: Path) -> str:
    """Absolute, since errand does not follow Python's directory. A last slash or dot stays."""
    return os.path.join(os.getcwd(), os.path.expanduser(path))
