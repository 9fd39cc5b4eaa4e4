"""Serves errand's calls, in the manner that `bridge.rs` describes."""

import asyncio
import contextlib
import json
import logging
import os
import socket
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine
from typing import Any

import modal
from failures import LOST, Failure, describe, mask_logs
from modal.container_process import ContainerProcess
from modal.exception import ConflictError, NotFoundError, SandboxTerminatedError
from sandboxes import Sandboxes

# The most input in one request. The SDK buffers several times as much.
CHUNK = 512 << 10

# Seconds that processes get to see EOF on stdin and clean up, before the sandbox is saved.
EOF_GRACE = 5

# Seconds that the bridge may spend finishing its work after errand has gone.
SHUTDOWN_TIMEOUT = 600

ACTIONS = {
    "open": "start the Modal sandbox",
    "exec": "start a process in the Modal sandbox",
    "release": "save or end the Modal sandbox",
    "list": "list the Modal sandboxes",
    "destroy": "remove the Modal sandbox",
}

log = logging.getLogger("errand")


class Tasks(set["asyncio.Task[None]"]):
    def start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self.add(task)
        task.add_done_callback(self.discard)

    async def finish(self, timeout: float | None = None) -> None:
        if self:
            await asyncio.wait(self, timeout=timeout)


async def send_input(source: socket.socket, process: ContainerProcess[bytes]) -> None:
    """Passes on the input and its end. The SDK retries by offset, so no byte is repeated."""
    while True:
        data = await asyncio.get_running_loop().sock_recv(source, CHUNK)
        if data:
            process.stdin.write(data)
        else:
            process.stdin.write_eof()
        await process.stdin.drain.aio()
        if not data:
            return


async def send_output(source: AsyncIterable[bytes], sink: socket.socket) -> None:
    with sink:
        async for data in source:
            # Output that nobody reads any more is discarded.
            with contextlib.suppress(ConnectionError):
                await asyncio.get_running_loop().sock_sendall(sink, data)


async def relay(process: ContainerProcess[bytes], streams: list[socket.socket]) -> None:
    stdin, stdout, stderr = streams

    async def feed() -> None:
        with stdin:
            try:
                await send_input(stdin, process)
            except modal.Error as error:
                log.warning("a process took no more input: %r", error)

    async def drain(source: AsyncIterable[bytes], sink: socket.socket) -> None:
        try:
            await send_output(source, sink)
        except Exception as error:
            log.warning("a process's output broke off: %r", error)
            # errand will now drop its end of the input, and the process should learn of that.
            await asyncio.wait([feeding], timeout=EOF_GRACE)

    feeding = asyncio.create_task(feed())
    await asyncio.gather(drain(process.stdout, stdout), drain(process.stderr, stderr))
    feeding.cancel()


class Session:
    """The sandbox that this bridge opened, kept alive and saved for as long as it is held."""

    def __init__(
        self, sandboxes: Sandboxes, sandbox: modal.Sandbox, name: str, persistent: bool
    ) -> None:
        self.sandboxes = sandboxes
        self.sandbox = sandbox
        self.name = name
        self.persistent = persistent
        self.relays = Tasks()
        self.periodic = Tasks()
        self.leaving = asyncio.Event()
        self.periodic.start(self.every(min(sandboxes.plan.lifetime / 3, 60), self.keep_alive))
        if persistent:
            self.periodic.start(self.every(sandboxes.plan.snapshot_seconds, self.save))

    async def every(self, seconds: float, action: Callable[[], Awaitable[None]]) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.leaving.wait(), seconds)
                return
            try:
                await action()
            except Exception as error:
                log.warning("%s failed: %r", action.__name__, error)

    async def keep_alive(self) -> None:
        # A running command keeps a sandbox from being idle. Without the guest there may be none.
        if not self.relays:
            await self.sandbox.exec.aio("true")
        if self.persistent:
            await self.sandboxes.touch(self.name)

    async def save(self) -> None:
        await self.sandboxes.save(self.name, self.sandbox.object_id, leaving=False)

    async def exec(self, argv: list[str], streams: list[socket.socket]) -> None:
        try:
            process = await self.sandbox.exec.aio(*argv, text=False)
        except (ConflictError, NotFoundError, SandboxTerminatedError) as error:
            raise Failure(LOST, f"lost the sandbox {self.sandbox.object_id}: {error}") from error
        self.relays.start(relay(process, streams))

    async def release(self) -> None:
        self.leaving.set()
        if self.persistent:
            await self.relays.finish(EOF_GRACE)
            await self.periodic.finish()
        await self.sandboxes.release(self.name, self.sandbox.object_id, self.persistent)


class Bridge:
    def __init__(self) -> None:
        self.session: Session | None = None

    async def perform(self, op: str, request: dict[str, Any], streams: list[socket.socket]) -> Any:
        if op == "exec":
            if self.session is None:
                raise Failure(LOST, "the sandbox is closed")
            return await self.session.exec(request["argv"], streams)
        if op == "release" and self.session:
            return await self.release()
        sandboxes = await Sandboxes.of(request.pop("plan"))
        if op == "open":
            sandbox, notices, is_new = await sandboxes.open(**request)
            self.session = Session(sandboxes, sandbox, **request)
            return {"id": sandbox.object_id, "notices": notices, "is_new": is_new}
        if op == "release":
            return await sandboxes.release(**request)
        if op == "destroy":
            return await sandboxes.destroy(**request)
        return await sandboxes.listing()

    async def release(self) -> None:
        session, self.session = self.session, None
        if session:
            await session.release()

    async def answer(self, line: socket.socket, *streams: socket.socket) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=line)
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, EOFError):
            request = json.loads(await reader.readuntil())
            op = request.pop("op")
            try:
                reply = {"ok": await self.perform(op, request, list(streams))}
            except Exception as error:
                reply = {"error": describe(error, ACTIONS[op])}
                for stream in streams:
                    stream.close()
            writer.write(json.dumps(reply).encode() + b"\n")
            await writer.drain()

    async def serve(self, control: socket.socket) -> None:
        calls = Tasks()
        while fds := await asyncio.to_thread(next_call, control):
            sockets = [socket.socket(fileno=fd) for fd in fds]
            for each in sockets:
                each.setblocking(False)
            calls.start(self.answer(*sockets))
        # errand has closed the socket or died. Let any open finish, so its sandbox can be released.
        async with asyncio.timeout(SHUTDOWN_TIMEOUT):
            await calls.finish()
            await self.release()


def next_call(control: socket.socket) -> list[int]:
    """The sockets of the next call; none once errand has gone."""
    try:
        return socket.recv_fds(control, 1, 4)[1]
    except ConnectionError:
        return []


def main() -> None:
    mask_logs()
    control = socket.socket(fileno=0)
    control.sendall(b'{"ok": null}\n')
    try:
        asyncio.new_event_loop().run_until_complete(Bridge().serve(control))
    except BaseException:
        log.exception("the bridge failed")
        os._exit(1)
    # Exit at once, since streams that are still open would block a normal shutdown.
    os._exit(0)
