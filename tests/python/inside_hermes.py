"""Runs in Hermes's environment, with the plug-in on, and uses it as Hermes's own loop does."""

import json
import os
import threading
import time

from model_tools import handle_function_call
from support import eventually, png
from tools import terminal_tool
from tools.interrupt import set_interrupt
from tools.process_registry import process_registry


def call(tool, task="a", **arguments):
    result = handle_function_call(tool, arguments, task_id=task)
    return json.loads(result) if isinstance(result, str) else result


def notifications():
    return [text for _, text in process_registry.drain_notifications()]


def tasks_have_their_own_shells():
    call("terminal", command="mkdir -p sub; cd sub; X=1")
    assert call("terminal", command="echo $X ${PWD##*/}")["output"] == "1 sub"
    assert call("terminal", "b", command="echo ${X-none}; ls -d sub")["output"] == "none\nsub"
    terminal_tool.cleanup_vm("a")
    assert call("terminal", command="echo ${X-none}")["output"] == "none"


def an_interrupt_stops_a_command():
    thread = threading.get_ident()

    def interrupt():
        eventually(lambda: os.path.exists("started"))
        set_interrupt(True, thread)

    threading.Thread(target=interrupt).start()
    result = call("terminal", command="echo up; touch started; sleep 600")
    set_interrupt(False)
    assert (result["exit_code"], result["output"]) == (130, "up\n[Command interrupted]"), result


def jobs_notify_and_can_be_stopped():
    job = call("terminal", command="read x; echo got $x", background=True, notify_on_complete=True)
    terminal_tool.cleanup_vm("a")
    assert call("process", "b", action="list")["processes"][0]["session_id"] == job["session_id"]
    call("process", "b", action="submit", session_id=job["session_id"], data="it")
    [told] = eventually(notifications)
    assert "completed normally" in told and "got it" in told, told
    assert "notifications" not in call("terminal", command="true")

    seen = call("terminal", command="true", background=True, notify_on_complete=True)
    call("process", action="wait", session_id=seen["session_id"])
    eventually(lambda: process_registry.get(seen["session_id"]).exited)
    job = call(
        "terminal", command="echo ready; sleep 600", background=True, watch_patterns=["ready"]
    )
    [told] = eventually(notifications)
    assert 'matched watch pattern "ready"' in told, told
    assert process_registry.kill_all() == 1
    assert (
        call("process", action="poll", session_id=job["session_id"])["completion_reason"]
        == "killed"
    )


def a_scripts_command_reaches_the_approval_prompt():
    asked = []
    terminal_tool.set_approval_callback(lambda command, *_, **__: asked.append(command) or "deny")
    os.environ["HERMES_INTERACTIVE"] = "1"
    code = "import hermes_tools; print(hermes_tools.terminal('rm -rf sub')['status'])"
    assert call("execute_code", code=code)["output"] == "blocked\n"
    assert asked == ["rm -rf sub"] and os.path.isdir("sub")
    terminal_tool.set_approval_callback(lambda *_, **__: time.sleep(0.2) or "once")
    assert call("terminal", command="rm -rf sub")["exit_code"] == 0 and not os.path.isdir("sub")


def pictures_are_sent_and_tools_that_are_off_are_refused():
    with open("a.png", "wb") as file:
        file.write(png())
    assert call("read_file", path="a.png")["content"][1]["image_url"]["url"].startswith(
        "data:image/png"
    )
    arguments = {"code": "import hermes_tools; print(hermes_tools.terminal('true')['error'])"}
    result = handle_function_call(
        "execute_code", arguments, task_id="a", enabled_tools=["read_file"]
    )
    assert "switched off" in json.loads(result)["output"]


tasks_have_their_own_shells()
an_interrupt_stops_a_command()
jobs_notify_and_can_be_stopped()
a_scripts_command_reaches_the_approval_prompt()
pictures_are_sent_and_tools_that_are_off_are_refused()
