"""Hermes's own checks and masking, which a tool that replaces one of its own must apply itself."""

import contextvars
import os
import re
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from agent import file_safety
from agent.redact import redact_sensitive_text, redact_terminal_output
from hermes_cli.plugins import resolve_pre_tool_block
from tools import approval, file_tools, terminal_tool
from tools.thread_context import propagate_context_to_thread

from .. import CallRequest

# What may be a header of a V4A patch, however it is indented.
HEADER = re.compile(
    r"^\s*\*\*\*\s*(?:(?:update|add|delete|move)\s+file|move\s+to)\s*:(.*)", re.I | re.M
)
WEB_TOOLS = ("web_search", "web_extract")


class Caller:
    """One call from Hermes. Make it on Hermes's thread, whose approval prompt it carries along."""

    def __init__(self, task_id: str, given: Mapping[str, Any]) -> None:
        self.task_id = task_id
        self.session_id: str = given.get("session_id") or ""
        self.enabled: list[str] | None = given.get("enabled_tools")
        self.remarks: dict[str, Any] = {}
        self.one_at_a_time = threading.Lock()
        self.check = propagate_context_to_thread(self.refusal)

    def refusal(self, request: CallRequest) -> str | None:
        tool, arguments = request.tool, request.arguments
        if request.from_script and self.enabled and tool not in self.enabled:
            return f"`{tool}` is switched off in this session."
        # Hermes has run these hooks for a direct call, and will for a web tool.
        if request.from_script and tool not in WEB_TOOLS:
            if why := resolve_pre_tool_block(tool, dict(arguments), self.task_id, self.session_id):
                return str(why)
        if tool in ("terminal", "execute_code"):
            return self.unapproved(request)
        if request.cwd is None and tool not in (*WEB_TOOLS, "process"):
            # With no directory a path cannot be checked. The backend is down, and a retry says why.
            self.remarks["hint"] = "A `terminal` call gives the reason."
            return "The backend could not be opened."
        for path in paths_of(request):
            if tool in ("read_file", "search_files"):
                why = file_safety.get_read_block_error(path)
            else:
                why = file_tools._check_sensitive_path(
                    path, self.task_id
                ) or file_safety.get_write_denied_error(path)
                if not why and not arguments.get("cross_profile"):
                    why = file_tools._check_cross_profile_path(path, self.task_id)
            if why:
                return str(why)
        return None

    def unapproved(self, request: CallRequest) -> str | None:
        config = terminal_tool._get_env_config()
        where = config["env_type"]
        reach = {"has_host_access": terminal_tool._docker_has_host_access(config)}
        if request.tool == "execute_code":
            verdict = approval.check_execute_code_guard(request.arguments["code"], where, **reach)
        elif stops_the_gateway(request.arguments["command"]):
            return "The gateway cannot be stopped or restarted from inside it. Use another shell."
        else:
            verdict = terminal_tool._check_all_guards(request.arguments["command"], where, **reach)
        if verdict.get("approved"):
            return None
        if verdict.get("status") == "pending_approval" and not request.from_script:
            self.remarks = {**verdict, "approval_pending": True}
        return str(verdict.get("message") or f"It was not approved: {verdict.get('description')}")


CALLER: contextvars.ContextVar[Caller] = contextvars.ContextVar("errand_caller")


def policy(request: CallRequest) -> str | None:
    # The plug-in's own calls, which follow and end jobs, have no caller.
    if request.tool == "process":
        return None
    caller = CALLER.get()
    with caller.one_at_a_time:
        why: str | None = caller.check(request)
    return why


def stops_the_gateway(command: str) -> bool:
    if os.environ.get("_HERMES_GATEWAY") != "1":
        return False
    from hermes_cli.cron import _contains_gateway_lifecycle_command

    return bool(_contains_gateway_lifecycle_command(command))


def paths_of(request: CallRequest) -> Iterator[str]:
    headers = HEADER.findall(request.arguments.get("patch", ""))
    named = [part.strip() for header in headers for part in (header, *header.split("->"))]
    for path in filter(None, [request.arguments.get("path"), *named]):
        yield os.path.join(request.cwd or "/", os.path.expanduser(path))


def redact(tool: str, arguments: Mapping[str, Any], value: Any) -> None:
    """Masks secrets in a result as Hermes's own tools do, if its config asks for that."""
    if isinstance(value, list):
        for item in value:
            redact(tool, arguments, item)
    if not isinstance(value, dict):
        return
    command = str(value.get("command") or arguments.get("command") or "")
    for key, item in value.items():
        if not isinstance(item, str):
            redact(tool, arguments, item)
        elif key == "content":
            value[key] = redact_sensitive_text(item, file_read=True)
        elif key in (
            "output",
            "new_output",
            "output_preview",
            "screen",
            "stderr",
            "error",
            "command",
        ):
            value[key] = redact_terminal_output(item, command)
