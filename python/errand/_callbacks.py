"""Runs a session's tools and its policy when errand asks, each on a thread of its own.

The reader thread never runs them, so they may take their time and may call the session.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import json
import logging
import threading
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ._hints import to_json
from ._link import Frame, Kind, Link, encode
from ._tools import Tool
from ._types import CallRequest, Error, Image, ToolError

Verdict = bool | str | None
Policy = Callable[[CallRequest], Verdict | Awaitable[Verdict]]
Caller = tuple[contextvars.Context, asyncio.AbstractEventLoop | None]

log = logging.getLogger("errand")


class Callbacks:
    def __init__(self, tools: Sequence[Tool[..., Any]], policy: Policy | None) -> None:
        self.tools = {tool.name: tool for tool in tools}
        self.policy = policy
        self.callers: dict[str, Caller] = {}

    def enter(self, call_id: str, blocking: bool) -> None:
        """What is run for this call gets its caller's context variables, and its loop."""
        caller = contextvars.copy_context(), None if blocking else asyncio.get_running_loop()
        if self.callers.setdefault(call_id, caller) is not caller:
            raise ValueError(f"a call with the id {call_id!r} is still running")

    def leave(self, call_id: str) -> None:
        del self.callers[call_id]

    def start(self, link: Link, frame: Frame) -> None:
        call_id = frame.json["id"]
        caller = self.callers.get(
            call_id.rpartition(".")[0] if frame.json["from_script"] else call_id
        )
        if caller is None:
            return reply_call_ended(link, frame)
        question = Question(self, link, frame, caller[1])
        link.asked[frame.id] = question.withdraw
        try:
            thread = threading.Thread(target=caller[0].copy().run, args=(question.answer,))
            thread.daemon = True
            thread.start()
        except RuntimeError as why:
            del link.asked[frame.id]
            link.send(Kind.ANSWER, frame.id, failure("failed", f"It could not run: {why}."))


def reply_call_ended(link: Link, frame: Frame) -> None:
    link.send(Kind.ANSWER, frame.id, failure("interrupted", "The call has ended."))


def failure(kind: str, message: str) -> bytes:
    return encode({"error": [kind, message.encode(errors="replace").decode()]})


class Question:
    def __init__(
        self, owner: Callbacks, link: Link, frame: Frame, loop: asyncio.AbstractEventLoop | None
    ) -> None:
        self.owner, self.link, self.frame, self.loop = owner, link, frame, loop
        self.withdrawn: concurrent.futures.Future[None] = concurrent.futures.Future()

    def withdraw(self) -> None:
        self.withdrawn.set_result(None)

    def answer(self) -> None:
        asked, number = self.frame.json, self.frame.id
        who = "The policy" if asked.get("policy") else f"The tool {asked['tool']}"
        try:
            text, data = self.decide() if asked.get("policy") else self.call()
            self.link.send(Kind.ANSWER, number, text, data)
        except ToolError as why:
            self.link.send(Kind.ANSWER, number, failure(why.kind, str(why)))
        except BaseException as why:
            if not self.withdrawn.done():
                log.warning("%s failed", who, exc_info=True)
            kind = why.kind if isinstance(why, Error) else "tool_failed"
            message = f"{who} failed: {type(why).__name__}: {why!s:.2000}"
            self.link.send(Kind.ANSWER, number, failure(kind, message))
        finally:
            self.link.asked.pop(number, None)

    def decide(self) -> tuple[bytes, bytes]:
        fields = ("tool", "arguments", "from_script", "id", "cwd", "target")
        assert self.owner.policy
        verdict = self.finish(self.owner.policy(CallRequest(*map(self.frame.json.get, fields))))
        if verdict is None or verdict is True:
            return encode({"result": [None, []]}), b""
        reason = verdict if isinstance(verdict, str) else ""
        raise ToolError(reason or "The owner's policy does not allow this call.")

    def call(self) -> tuple[bytes, bytes]:
        asked = self.frame.json
        result = self.finish(self.owner.tools[asked["tool"]]._run(asked["arguments"]))
        pictures: list[bytes] = []

        def plain(value: object) -> object:
            if isinstance(value, Image):
                pictures.append(value.data)
                return f"[picture {len(pictures)}]"
            return to_json(value)

        text = json.dumps(result, default=plain, allow_nan=False)
        sizes = [len(picture) for picture in pictures]
        return f'{{"result":[{text},{sizes}]}}'.encode(), b"".join(pictures)

    def finish(self, value: Any) -> Any:
        """Awaits what an async function gave: on the caller's loop, or else on a new one."""
        if not inspect.isawaitable(value):
            return value

        async def until_withdrawn() -> Any:
            loop, task = asyncio.get_running_loop(), asyncio.current_task()
            assert task
            cancel = task.cancel

            def on_withdrawal(_: object) -> None:
                with contextlib.suppress(RuntimeError):
                    loop.call_soon_threadsafe(cancel)

            self.withdrawn.add_done_callback(on_withdrawal)
            return await value

        if self.loop is None:
            return asyncio.run(until_withdrawn())
        return asyncio.run_coroutine_threadsafe(until_withdrawn(), self.loop).result()
