"""The environment in which Hermes's own tools run their commands, as a session of errand's."""

import contextlib
import shlex
import threading
import time
from collections.abc import Callable
from typing import Any

from tools.environments.base import touch_activity_if_due
from tools.interrupt import is_interrupted

from .. import Error, ExecTimeout, Process, Session
from .._adapting import in_a_shell, text

# The seconds between two looks at whether the user has interrupted.
POLL = 0.05
MAX_EXACT = 256 << 20
TIMED_OUT, INTERRUPTED = 124, 130


class Environment:
    def __init__(self, session: Session, cwd: str, timeout: float, is_persistent: bool) -> None:
        self.session, self.timeout = session, timeout
        # Hermes reads this. Without it, it cleans up after each turn.
        self._persistent = is_persistent
        self.cwd = session.stat(".").path
        # Hermes's default `cwd` may exist only on the host, or be another user's home.
        with contextlib.suppress(OSError):
            if cwd not in ("", "/root") and (wanted := session.stat(cwd)).kind == "directory":
                self.cwd = wanted.path

    def execute(
        self,
        command: str,
        cwd: str = "",
        *,
        timeout: float | None = None,
        stdin_data: str | None = None,
        bounded_capture: bool = False,
        **_: object,
    ) -> dict[str, Any]:
        """Only the model's own commands have `bounded_capture`. Those keep their directory and
        their variables. The others serve Hermes's file tools, and need their output exact."""
        seconds, where = timeout or self.timeout, cwd or self.cwd
        try:
            if bounded_capture and stdin_data is None:
                output, code = self._for_the_model(command, where, seconds)
            else:
                output, code = self._exactly(command, where, seconds, stdin_data)
        except (OSError, Error) as why:
            output, code = f"errand: {why}", 1
        # Hermes's guide names one key, and its code reads the other.
        return {"output": output, "returncode": code, "exit_code": code}

    def _for_the_model(self, command: str, cwd: str, seconds: float) -> tuple[str, int]:
        if cwd != self.session.stat(".").path:
            self.session.call("terminal", {"command": f"cd -- {shlex.quote(cwd)}"})
        arguments = {"command": command, "timeout": seconds}
        result = self.session.call("terminal", arguments, stop_when=watch_for_an_interrupt())
        with contextlib.suppress(OSError):
            self.cwd = self.session.stat(".").path
        parts = (result.get(key) for key in ("output", "error", "notice"))
        code = result.get("exit_code")
        return "\n".join(filter(None, parts)), 1 if code is None else code

    def _exactly(
        self, command: str, cwd: str, seconds: float, stdin: str | None
    ) -> tuple[str, int]:
        is_stopped, output = watch_for_an_interrupt(), bytearray()
        with self.session.spawn(
            in_a_shell(command), cwd, None, None, seconds, merge_stderr=True
        ) as process:
            threading.Thread(target=feed, args=(process, stdin or ""), daemon=True).start()
            while not is_stopped():
                with contextlib.suppress(TimeoutError):
                    if not (piece := process.receive(POLL)):
                        break
                    output += piece[1]
                if len(output) > MAX_EXACT:
                    raise Error("the command printed over 256 MiB", "too_large")
            else:
                return text(bytes(output)) + "\n[Command interrupted]", INTERRUPTED
            try:
                code = process.wait()
            except ExecTimeout:
                return text(bytes(output)) + f"\n[Command timed out after {seconds}s]", TIMED_OUT
        return text(bytes(output)), 128 - code if code < 0 else code

    def cleanup(self) -> None:
        self.session.close()


def feed(process: Process, data: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        process.write(data.encode(errors="surrogateescape"))
        process.close_stdin()


def watch_for_an_interrupt() -> Callable[[], bool]:
    """Each look also tells Hermes that the agent is not idle."""
    activity = {"last_touch": time.monotonic(), "start": time.monotonic()}

    def is_stopped() -> bool:
        touch_activity_if_due(activity, "a command is running")
        return bool(is_interrupted())

    return is_stopped
