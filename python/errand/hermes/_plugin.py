"""The tools that Hermes sees."""

import base64
import functools
import json
from typing import Any

from hermes_cli.plugins import invoke_hook
from tools import code_execution_tool, file_tools, terminal_tool  # noqa: F401  So theirs come first.
from tools.registry import registry

from .. import Error, Result
from . import _checks, _jobs, _tasks
from ._environment import watch_for_an_interrupt

TOOLS = ("terminal", "process", "execute_code", "read_file", "write_file", "patch", "search_files")

Json = dict[str, Any]


def install(ctx: Any) -> None:
    schemas = describe()
    for name in TOOLS:
        old = registry.get_entry(name)
        handler = functools.partial(handle, name)
        ctx.register_tool(name, old.toolset, schemas[name], handler, emoji=old.emoji, override=True)
    # Hermes rebuilds the schema of `execute_code` for each agent, even if a plug-in has overridden
    # the tool. So replace the function that builds it.
    code_execution_tool.build_execute_code_schema = script_schema


def describe(off: frozenset[str] = frozenset()) -> dict[str, Json]:
    with _tasks.open_session(None, off) as session:
        return {tool["function"]["name"]: tool["function"] for tool in session.tools("openai")}


def script_schema(enabled_sandbox_tools: set[str] | None = None, mode: str | None = None) -> Json:
    every = code_execution_tool.SANDBOX_ALLOWED_TOOLS
    off = every - (every if enabled_sandbox_tools is None else enabled_sandbox_tools)
    return describe(frozenset(off))["execute_code"]


def handle(tool: str, arguments: Json, **given: Any) -> str | Json:
    task_id = given.get("task_id") or "default"
    try:
        owner = _jobs.owner(arguments.get("session_id")) if tool == "process" else None
        with _tasks.using(task_id, owner) as task:
            result = run(task, tool, arguments, _checks.Caller(task_id, given))
    except Error as why:
        result = Result(error=str(why), error_kind=why.kind)
    _checks.redact(tool, arguments, result)
    text = json.dumps(result, ensure_ascii=False)
    if not result.images:
        return text
    urls = (
        f"data:{it.media_type};base64,{base64.b64encode(it.data).decode()}" for it in result.images
    )
    pictures = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {
        "_multimodal": True,
        "content": [{"type": "text", "text": text}, *pictures],
        "text_summary": text,
    }


def run(task: _tasks.Task, tool: str, arguments: Json, caller: _checks.Caller) -> Result:
    token = _checks.CALLER.set(caller)
    try:
        result = task.session.call(tool, arguments, stop_when=watch_for_an_interrupt())
    finally:
        _checks.CALLER.reset(token)
    result.update(caller.remarks)
    if tool == "terminal" and "session_id" in result:
        _jobs.register_job(task, result, arguments["command"])
    elif tool == "terminal" and not result.get("error"):
        transform(result, arguments, task)
    elif tool == "process":
        _jobs.note(task, arguments, result, _tasks.all_tasks())
    task.add_news(result)
    return result


def transform(result: Result, arguments: Json, task: _tasks.Task) -> None:
    """Other plug-ins may rewrite a command's output."""
    rewritten = invoke_hook(
        "transform_terminal_output",
        command=arguments["command"],
        output=result["output"],
        returncode=result["exit_code"],
        task_id=task.name,
        env_type=task.session.backend,
    )
    result["output"] = next((it for it in rewritten if isinstance(it, str)), result["output"])
