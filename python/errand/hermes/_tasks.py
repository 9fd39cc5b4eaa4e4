"""A session for each of Hermes's tasks, on Hermes's settings and with its lifetimes."""

import contextlib
import functools
import hashlib
import json
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from hermes_constants import get_hermes_home
from tools import terminal_tool, web_tools

from .. import Result, Session, Tool
from .._adapting import MAX_OUTPUT, SHARED_BACKENDS, in_a_shell, shell_code, text
from . import _checks

IMAGES = ("docker_image", "singularity_image", "modal_image", "daytona_image")


def web_tool(schema: dict[str, Any]) -> Tool[..., Any]:
    """Hermes's own, with its providers and its hooks."""

    def call(**arguments: Any) -> Any:
        from model_tools import handle_function_call

        task_id = _checks.CALLER.get().task_id
        return json.loads(handle_function_call(schema["name"], arguments, task_id=task_id))

    # Hermes also accepts search hits in `urls`, but its schema omits them. Drop the item type.
    parameters = json.loads(json.dumps(schema["parameters"]))
    parameters["properties"].get("urls", {}).pop("items", None)
    about = {"name": schema["name"], "description": schema["description"]}
    return Tool(call, **about, schema=parameters, read_only=True, replace=True)


def open_session(task_id: str | None, off: frozenset[str] = frozenset()) -> Session:
    """Hermes has chosen its tools already. Its approvals go by its own idea of the backend."""
    config, own = terminal_tool._get_env_config(), terminal_tool.resolve_task_overrides(task_id)
    backend = config["env_type"]
    cwd = own.get("cwd") or terminal_tool.get_session_cwd(task_id) or config["cwd"]
    if backend not in SHARED_BACKENDS and terminal_tool._is_unusable_container_cwd(cwd):
        cwd = config["cwd"]
    terminal = {
        "backend": backend,
        # `/root` is Hermes's default in a container, where errand knows the image's own home.
        "cwd": "." if backend not in SHARED_BACKENDS and cwd == "/root" else cwd,
        **{key: own[key] for key in IMAGES if own.get(key)},
    }
    if is_isolated(task_id):
        terminal["sandbox"] = f"hermes-{hashlib.sha256(str(task_id).encode()).hexdigest()[:16]}"
    volumes = config["docker_volumes"]
    if config["host_cwd"] not in (None, os.getcwd()) and not any(
        ":/workspace" in it for it in volumes
    ):
        terminal["docker_volumes"] = [*volumes, f"{config['host_cwd']}:/workspace"]
    file = get_hermes_home() / "config.yaml"
    return Session(
        file if file.exists() else os.devnull,
        overrides={
            "terminal": terminal,
            "toolsets": ["all"],
            # Its checks would judge a call on another target as one on this backend.
            "targets": None,
            # With that key Hermes takes its own.
            "checkpoints.enabled": False,
            "agent.disabled_toolsets": sorted(off),
        },
        tools=map(web_tool, (web_tools.WEB_SEARCH_SCHEMA, web_tools.WEB_EXTRACT_SCHEMA)),
        policy=_checks.policy,
    )


def is_isolated(task_id: str | None) -> bool:
    """Whether the task has an image of its own, as an evaluation's has."""
    return bool(terminal_tool._resolve_container_task_id(task_id) != "default")


class Task:
    """It stands where Hermes keeps its environments, and so is cleaned up when one of those is."""

    def __init__(self, name: str, task_id: str) -> None:
        self.name = name
        self.session = open_session(task_id)
        # Calls and jobs under way.
        self.users = 0
        self.notices: deque[str] = deque(maxlen=128)
        self.events: deque[dict[str, Any]] = deque(maxlen=128)
        self.has_listener = False
        # Hermes reads this. Without it, it cleans up after each turn.
        self._persistent = (
            not is_isolated(task_id) or terminal_tool._get_env_config()["container_persistent"]
        )

    def add_news(self, result: Result) -> None:
        """Job events come through Hermes. Only those that it cannot deliver come in a result."""
        notices = [*drain(self.notices), *filter(None, [result.get("notice")])]
        result.pop("notifications", None)
        if notices:
            result["notice"] = " ".join(notices)
        if events := drain(self.events):
            result["notifications"] = events

    def execute(
        self,
        command: str,
        cwd: str = "",
        *,
        timeout: float | None = None,
        stdin_data: str | None = None,
        **_: object,
    ) -> dict[str, Any]:
        """Hermes saves long results in the sandbox, and fetches pictures from it, with this."""
        run = functools.partial(self.session.exec, merge_stderr=True, keep_last=4 * MAX_OUTPUT)
        done = run(in_a_shell(command), cwd or None, input=stdin_data, timeout=timeout or 180)
        return {"output": text(done.stdout), "returncode": shell_code(done)}

    def cleanup(self) -> None:
        with lock:
            if self.users or tasks.get(self.name) is not self:
                return
            del tasks[self.name]
        self.session.close()

    def hold(self, change: int) -> None:
        """Hermes drops an environment before its cleanup, so each use puts it back."""
        with lock:
            self.users += change
        with terminal_tool._env_lock:
            terminal_tool._active_environments[self.name] = self
            terminal_tool._last_activity[self.name] = time.time()


def drain(items: deque[Any]) -> list[Any]:
    taken = []
    with contextlib.suppress(IndexError):
        while True:
            taken.append(items.popleft())
    return taken


tasks: dict[str, Task] = {}
lock = threading.RLock()


def all_tasks() -> list[Task]:
    with lock:
        return list(tasks.values())


@contextlib.contextmanager
def using(task_id: str, task: Task | None = None) -> Iterator[Task]:
    """Tasks share one sandbox, as in Hermes. If it is a throwaway, they must share its session."""
    config = terminal_tool._get_env_config()
    is_throwaway = config["env_type"] not in SHARED_BACKENDS and not config["container_persistent"]
    name = "default" if is_throwaway and not is_isolated(task_id) else task_id
    with lock:
        if task is None:
            task = tasks[name] = tasks.get(name) or Task(name, task_id)
        task.hold(1)
    terminal_tool._start_cleanup_thread()
    try:
        yield task
    finally:
        task.hold(-1)
