"""Shows errand's jobs in Hermes's process registry, which notifies the agent and stops them."""

import contextlib
import threading
import time
from collections.abc import Mapping
from typing import Any

from gateway.session_context import async_delivery_supported, get_session_env
from tools import terminal_tool
from tools.approval import get_current_session_key
from tools.process_registry import ProcessSession, process_registry

from .. import Error, Result
from ._tasks import Task

# What tells the gateway where a job's news goes.
ROUTE = ("platform", "chat_id", "user_id", "user_name", "thread_id", "message_id")


class Job:
    """Hermes ends a job that has a terminal by calling `terminate` on that."""

    def __init__(self, task: Task, job_id: str, route: dict[str, str] | None) -> None:
        self.task, self.id, self.route = task, job_id, route

    def act(self, action: str) -> Result:
        result = self.task.session.call("process", {"action": action, "session_id": self.id})
        self.task.notices.extend(filter(None, [result.get("notice")]))
        return result

    def terminate(self, force: bool = False) -> None:
        with contextlib.suppress(Error):
            self.act("kill")


def find(job_id: object) -> Job | None:
    job = getattr(process_registry.get(str(job_id)), "_pty", None)
    return job if isinstance(job, Job) else None


def owner(job_id: object) -> Task | None:
    """As in Hermes, any task reaches a job by its id."""
    job = find(job_id)
    return job.task if job else None


def register_job(task: Task, started: Result, command: str) -> None:
    route = {part: get_session_env(f"HERMES_SESSION_{part.upper()}", "") for part in ROUTE}
    route["session_key"] = get_current_session_key(default="") or task.name
    job = Job(task, started["session_id"], route if async_delivery_supported() else None)
    # It has no pid here, since Hermes would take that for one of this machine.
    record = ProcessSession(
        job.id,
        command,
        task_id=terminal_tool._resolve_container_task_id(task.name),
        session_key=route["session_key"],
        started_at=time.time(),
        pid_scope="sandbox",
        notify_on_complete=bool(job.route and started.get("notify_on_complete")),
        _pty=job,
        **{f"watcher_{part}": route[part] for part in ROUTE},
    )
    with process_registry._lock:
        process_registry._prune_if_needed()
        process_registry._running[job.id] = record
    if record.notify_on_complete and route["platform"]:
        watcher = {"session_id": job.id, "check_interval": 5, "notify_on_complete": True}
        process_registry.pending_watchers.append({**watcher, **route})
    task.hold(1)
    wants_end = bool(started.get("notify_on_complete"))
    threading.Thread(target=await_end, args=(job, record, wants_end), daemon=True).start()
    if not task.has_listener:
        task.has_listener = True
        threading.Thread(target=pass_events_on, args=(task,), daemon=True).start()


def await_end(job: Job, record: Any, wants_end: bool) -> None:
    while (end := job.act("wait")).get("status") == "timeout":
        record.output_buffer = end["output"]
    if not record.exited:
        record.output_buffer, record.exit_code = end.get("output", ""), end.get("exit_code", -1)
        record.completion_reason = end.get("completion_reason", "lost")
        record.termination_source = end.get("termination_source", "")
        record.exited = True
        if wants_end and not job.route and record.completion_reason != "killed":
            told = {"session_id": job.id, "command": record.command, "exit_code": record.exit_code}
            job.task.events.append({"type": "completion", **told, "output": record.output_buffer})
        process_registry._move_to_finished(record)
    job.task.hold(-1)


def pass_events_on(task: Task) -> None:
    for event in task.session.events():
        # A job's first event can come before the call that started it has returned.
        deadline = time.monotonic() + 5
        while not (job := find(event["session_id"])) and time.monotonic() < deadline:
            time.sleep(0.01)
        if job and job.route and event["type"] in ("watch_match", "watch_disabled"):
            process_registry.completion_queue.put({**event, **job.route})
            if event["type"] == "watch_disabled":
                process_registry.get(job.id).notify_on_complete = True
        elif event["type"] != "completion":
            task.events.append(event)


def note(task: Task, arguments: Mapping[str, Any], result: Result, tasks: list[Task]) -> None:
    """An end that the agent has seen needs no notification. A list has the jobs of the other tasks
    that share its sandbox, since Hermes renames a task when it compresses the conversation."""
    if "completion_reason" in result:
        is_poll = arguments.get("action") == "poll"
        seen = process_registry._poll_observed if is_poll else process_registry._completion_consumed
        seen.add(result["session_id"])
    sandbox_of = terminal_tool._resolve_container_task_id
    for other in tasks if "processes" in result else []:
        if other is not task and sandbox_of(other.name) == sandbox_of(task.name):
            listed = other.session.call("process", {"action": "list"})
            other.notices.extend(filter(None, [listed.get("notice")]))
            result["processes"] += listed.get("processes", [])
