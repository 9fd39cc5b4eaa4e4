"""`AsyncSession`, which holds the logic of `Session` too."""

import copy
import inspect
import json
import logging
import math
import os
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from ._callbacks import Callbacks, Policy
from ._channel import Channel
from ._checkpoints import Checkpoint, Paths, Restored, checkpoint_of, id_of, paths_of, restored_of
from ._exchange import Exchange, OnOutput
from ._forward import Forward, open_forward
from ._hints import to_json
from ._inbox import run_blocking
from ._link import Frame, Kind
from ._process import AsyncProcess, Streams
from ._tools import Tool
from ._types import Completed, Copied, Error, ExecTimeout, FileInfo, Image, Result, Snapshot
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
        name: Joins the named session, and starts that if need be. It runs in the background, and
            any number of programs can share its sandbox, shell, jobs and interpreter. All must give
            the same settings. `tools` and `policy` apply to this object's calls alone.

    Attributes:
        backend: The value of `terminal.backend`.
        targets: The names that `on` takes: "default", and those in the config's `targets`.
        instructions: What to tell a model of where its commands run.
        has_own_files: Whether the backend is a sandbox with a filesystem of its own, as a container
            is. If not, it works on an account's files.
        service: The name of the Compose service, if the backend is one. `on` takes that too.
        lacks: For a fork that does not have all of its parent's files to itself, why.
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
        name: str | None = None,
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
        run_blocking(self._open(Channel(options, self._callbacks, self._blocking, name=name)))

    async def _open(self, channel: Channel) -> None:
        self._channel = channel
        weakref.finalize(self, channel.cancel)
        about = await channel.opened.get() or channel.outcome().json
        self._targets: dict[str, tuple[str, bool, str | None]] = about["targets"]
        self._keeps_open: AsyncSession | None = None
        self._choose("default")
        self.targets: list[str] = list(self._targets)
        self.lacks: str | None = about["lacks"]
        self.instructions: str = about["instructions"]
        for warning in filter(None, [*about["warnings"], self.lacks]):
            log.warning("%s", warning.removeprefix("--set: "))
        self._cancelled: deque[Exchange] = deque(maxlen=128)

    def _choose(self, target: str) -> None:
        self._target = target
        self.backend: str = self._targets[target][0]
        self.has_own_files: bool = self._targets[target][1]
        self.service: str | None = self._targets[target][2]

    async def __aenter__(self: Self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def on(self, target: str) -> "AsyncSession":
        """The same session, whose methods, and whose calls with no `on`, act on this target.
        Closing it closes the whole session."""
        if target not in self._targets and target == self._targets["default"][2]:
            target = "default"
        elif target not in self._targets:
            raise ValueError(f"there is no target {target!r}: use one of {', '.join(self.targets)}")
        other = copy.copy(self)
        other._keeps_open = self
        other._choose(target)
        return other

    async def close(self) -> None:
        """Interrupts calls, ends jobs, and lets go of the sandbox. What is persistent stays. A
        named session goes on, and only this object's calls and programs end."""
        channel = self._channel
        if channel.last is None and not channel.link.why_gone:
            await channel.stop(wait=None)
            channel.outcome()

    async def end(self) -> None:
        """As `close`, but a named session ends too, for all who have joined it."""
        await self._request({"end": {}})
        await self.close()

    async def close_target(self) -> None:
        """Lets go of this one target, and leaves the others. That stops a Compose service."""
        await self._request({"close_target": {}})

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
        untold = self._pending_notices() if self._cancelled else ((), ())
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

    def _pending_notices(self) -> tuple[list[str], list[Any]]:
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
        program = program_of(argv, cwd, env, timeout, merge_stderr)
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

        program["has_input"] = input is not None
        data = input.encode() if isinstance(input, str) else input
        end = (await self._request({"exec": [user, program]}, data, collect)).json
        stdout, stderr = bytes(streams["stdout"]), bytes(streams["stderr"])
        if end["timed_out"]:
            raise ExecTimeout(
                f"the program was ended at its timeout of {timeout} s", stdout, stderr
            )
        return Completed(end["exit_code"], stdout, stderr, truncated)

    async def spawn(
        self,
        argv: Sequence[Path],
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        timeout: float | None = None,
        *,
        merge_stderr: bool = False,
        terminal: tuple[int, int] | None = None,
    ) -> AsyncProcess:
        """Starts a program as `exec` does, and returns a handle on it as soon as it runs.

        Args:
            terminal: Gives it a terminal of these rows and columns. All its output is then stdout.
        """
        program = program_of(argv, cwd, env, timeout, merge_stderr)
        program.update(has_input=True, is_spawned=True, terminal=terminal)
        streams = Streams(self._channel.link, self._blocking)
        work = {"exec": [user, program]}
        started = await streams.begin({"in": [self._channel.id, self._target, work]})
        return AsyncProcess(self, streams, started.json, user)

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

    async def list_dir(
        self, path: Path = ".", *, user: str | None = None, follow_symlinks: bool = True
    ) -> list[FileInfo]:
        """The entries of a directory, up to 20,000, by name. A broken link is never followed."""
        entries = await self._file(user, path, "list", follow=follow_symlinks)
        return [FileInfo(**entry) for entry in entries]

    async def make_dir(self, path: Path, *, user: str | None = None) -> None:
        """Makes a directory and its parents, unless it exists."""
        await self._file(user, path, "make_dir")

    async def remove(self, path: Path, *, user: str | None = None) -> None:
        """Removes a file, a link, or a directory and all that it holds."""
        try:
            await self._file(user, path, "remove")
        except Error as why:
            if why.kind == "invalid_argument" and "is refused" in str(why):
                raise ValueError(str(why)) from None
            raise

    async def rename(self, src: Path, dst: Path, *, user: str | None = None) -> None:
        """Gives a file, a link or a directory a new path, also on another filesystem. As
        `os.replace` does, it replaces a file or an empty directory there."""
        await self._file(user, src, "rename", to=dst)

    async def set_owner(self, path: Path, owner: str, *, user: str | None = None) -> None:
        """Gives a file to `USER`, `USER:GROUP` or `:GROUP`. A link is not followed."""
        await self._file(user, path, "set_owner", owner=owner)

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

    async def snapshot(self, label: str = "") -> str:
        """Saves the sandbox's whole filesystem, with owners and times, and its shell state. Returns
        the id that `fork` and `terminal.snapshot` take. Processes are paused meanwhile, and are not
        saved. The snapshot stays until it is removed."""
        return str((await self._request({"snapshot": label})).json["id"])

    async def snapshots(self) -> list[Snapshot]:
        """The snapshots of this backend, newest first: those of other sessions too."""
        return [Snapshot(**it) for it in (await self._request({"snapshots": {}})).json]

    async def remove_snapshot(self, id: str) -> None:
        """Removes a snapshot. It fails while a session that has started from it is open."""
        await self._request({"remove_snapshot": id})

    async def fork(
        self,
        checkpoint: Checkpoint | str | None = None,
        *,
        overrides: Mapping[str, Any] | None = None,
    ) -> "AsyncSession":
        """Opens a session in a throwaway sandbox that starts as this one is now, with this
        session's tools and policy. Close it as any other. This session can `restore` the fork's
        checkpoints.

        Where the backend has snapshots, the fork has the whole filesystem. Elsewhere, or if
        `overrides` choose another backend or image, it has a checkpoint's files over a fresh image,
        and its `lacks` says so.

        Args:
            checkpoint: A checkpoint, or the id of a snapshot, to start from instead.
        """
        own = self._channel
        start = [own.id, self._target, id_of(checkpoint or "now")]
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


def program_of(
    argv: Sequence[Path],
    cwd: Path | None,
    env: Mapping[str, str] | None,
    timeout: float | None,
    merge_stderr: bool,
) -> dict[str, object]:
    if isinstance(argv, (str, bytes)):
        raise TypeError('argv is a list of words: for a command line, give ["sh", "-c", line]')
    if timeout is not None and not 0 < timeout < math.inf:
        raise ValueError("timeout is a number of seconds above 0, or None")
    where = {"argv": list(argv), "cwd": cwd, "env": dict(env or {})}
    return {**where, "merge_stderr": merge_stderr, "timeout": timeout}


def on_the_host(path: Path) -> str:
    """Absolute, since errand does not follow Python's directory. A last slash or dot stays."""
    return os.path.join(os.getcwd(), os.path.expanduser(path))
