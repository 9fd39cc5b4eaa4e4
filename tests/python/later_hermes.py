"""Runs in the environment of Hermes 0.19.0, the last release that can be installed.

A stand-in for the later releases' interface takes the plug-in's registration. The environment that
the provider makes then serves 0.19.0's real tools, which call it as the later ones do.
"""

import abc
import json
import sys
import threading
import types

import hermes_cli
from model_tools import handle_function_call
from tools import terminal_tool
from tools.interrupt import set_interrupt

import errand.hermes


class TerminalEnvironmentProvider(abc.ABC):
    @property
    @abc.abstractmethod
    def name(self): ...

    @abc.abstractmethod
    def is_available(self): ...

    @abc.abstractmethod
    def create_environment(self, **options): ...


hermes_cli.__version__, registered = "0.23.5", []
sys.modules["agent.terminal_env_provider"] = types.SimpleNamespace(
    TerminalEnvironmentProvider=TerminalEnvironmentProvider
)
errand.hermes.register(
    types.SimpleNamespace(register_terminal_environment_provider=registered.append)
)
[provider] = registered
assert isinstance(provider, TerminalEnvironmentProvider) and provider.is_available()
assert (provider.name, provider.is_container, provider.skip_container_guards) == (
    "errand",
    True,
    False,
)


def create(env_type, image, cwd, timeout, task_id="default", **_):
    given = {"container_persistent": False}
    return provider.create_environment(
        cwd=cwd, timeout=timeout, task_id=task_id, image=None, container_config=given, later=1
    )


terminal_tool._create_environment = create


def call(tool, **arguments):
    return json.loads(handle_function_call(tool, arguments))


assert call("terminal", command="mkdir -p /workspace/a; cd /workspace/a; X=1")["exit_code"] == 0
result = call("terminal", command="echo $X $PWD $(cat /proc/$PPID/comm); exit 3")
assert (result["output"], result["exit_code"]) == ("1 /workspace/a errand-super", 3), result
assert not call("write_file", path="b.txt", content="one\n" * 100_000).get("error")
assert call("patch", path="b.txt", old_string="one", new_string="two", replace_all=True)["success"]
assert call("terminal", command="grep -c two /workspace/a/b.txt")["output"] == "100000"
assert call("read_file", path="b.txt", limit=1)["content"].startswith("1|two")
script = "from hermes_tools import terminal; print(terminal('echo $((6 * 7))')['output'])"
assert call("execute_code", code=script)["output"].strip() == "42"
assert call("terminal", command="sleep 600", timeout=1)["exit_code"] == 124

environment = terminal_tool._active_environments["default"]
assert environment.execute("exit 5") == {"output": "", "returncode": 5, "exit_code": 5}
assert environment.execute("echo up; sleep 600", timeout=1)["returncode"] == 124
threading.Timer(1, set_interrupt, [True, threading.get_ident()]).start()
assert call("terminal", command="sleep 600")["exit_code"] == 130
assert environment.execute("sleep 600")["returncode"] == 130
terminal_tool.cleanup_vm("default")
assert environment.execute("true")["returncode"] == 1
