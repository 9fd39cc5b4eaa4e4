"""Python functions as tools, and as a policy."""

import asyncio
import contextvars
import gc
import os
import threading

import pytest
from support import Sleeper, eventually, png

import errand

WHO = contextvars.ContextVar("who")


def script(session, code, **options):
    result = session.call(
        "execute_code", {"code": f"from hermes_tools import *\n{code}"}, **options
    )
    assert result["status"] == "success", result
    return result["output"].strip()


@errand.tool(read_only=True)
def orders(customer: str, limit: int = 2) -> dict:
    """Find a customer's orders.

    Args:
        customer: Whose to find.
    """
    if customer == "none":
        raise errand.ToolError("No such customer.", "not_found")
    return {"ids": list(range(limit)), "pid": os.getpid(), "who": WHO.get(None)}


async def double(n: int) -> int:
    """Doubles."""
    await asyncio.sleep(0)
    return 2 * n


def test_a_function_is_a_tool_and_a_typed_stub():
    with errand.Session(tools=[orders, double]) as session:
        WHO.set("ann")
        expected = {"ids": [0], "pid": os.getpid(), "who": "ann"}
        assert session.call("orders", {"customer": "a", "limit": "1"}) == expected
        assert (
            script(session, "print(orders('a', 1), double(n=4))") == f"{expected} {{'result': 8}}"
        )
        assert script(session, "print(orders('none')['error_kind'])") == "not_found"
        shown = script(session, "import inspect; print(inspect.signature(orders), orders.__doc__)")
        assert shown.startswith("(customer: 'str', limit: 'int' = 2) -> 'dict[str, Any]' Find a")
        assert "customer: Whose to find." in shown
    assert orders("a", 0)["ids"] == []


def test_a_tool_may_fail_show_pictures_and_call_its_session():
    def broken():
        raise SystemExit("no")

    def odd():
        return {"a": object()}

    def draw():
        return {"chart": errand.Image(png())}

    def nested(depth: int):
        return (
            session.call("nested", {"depth": depth - 1})
            if depth
            else session.exec(["true"]).exit_code
        )

    with errand.Session(tools=[broken, odd, draw, nested]) as session:
        assert session.call("broken")["error"] == "The tool broken failed: SystemExit: no"
        assert "object is not JSON" in session.call("odd")["error"]
        drawn = session.call("draw")
        assert (drawn, drawn.images[0].data) == ({"chart": "[picture 1]"}, png())
        assert session.call("nested", {"depth": 40}) == {"result": 0}


def test_a_scripts_calls_run_at_once():
    barrier = threading.Barrier(8, timeout=100)

    def meet():
        return barrier.wait()

    code = "from concurrent.futures import ThreadPoolExecutor as T\n"
    code += "print(sorted(T(8).map(lambda _: meet()['result'], range(8))))"
    with errand.Session(tools=[meet]) as session:
        assert script(session, code) == str(list(range(8)))


def test_an_async_tool_runs_on_its_callers_loop_and_is_cancelled():
    async def main():
        started, ended = asyncio.Event(), asyncio.Event()

        async def hang():
            assert asyncio.get_running_loop() is loop and WHO.get() == "bob"
            started.set()
            try:
                await asyncio.sleep(600)
            finally:
                ended.set()

        loop = asyncio.get_running_loop()
        WHO.set("bob")
        async with errand.AsyncSession(tools=[hang]) as session:
            code = "import hermes_tools; hermes_tools.hang()"
            task = asyncio.create_task(session.call("execute_code", {"code": code}))
            await asyncio.wait_for(started.wait(), 100)
            task.cancel()
            await asyncio.wait_for(ended.wait(), 100)

    asyncio.run(main())


def test_a_policy_sees_every_call_with_its_directory_and_id():
    seen = []

    def policy(call):
        seen.append((call.tool, call.id, call.from_script, call.cwd))
        command = call.arguments.get("command")
        return (
            1 / 0 if command == "crash" else {"touch no": "Not that.", "false": False}.get(command)
        )

    with errand.Session(policy=policy) as session:
        code = "print(terminal('touch no', workdir='/')['error'])"
        assert script(session, code, id="toolu_1") == "Not that."
        here = session.stat(".").path
        assert seen == [
            ("execute_code", "toolu_1", False, here),
            ("terminal", "toolu_1.1", True, "/"),
        ]
        for command in ("touch no", "false", "crash"):
            assert session.call("terminal", {"command": command})["error_kind"] == "denied"
        with pytest.raises(FileNotFoundError):
            session.stat("no")


def test_a_session_whose_policy_is_its_owners_method_is_collected(session):
    class Agent:
        def __init__(self):
            self.session = errand.Session(policy=self.check, tools=[self.name])

        def check(self, _):
            return True

        def name(self) -> str:
            """Says who this is."""
            return "agent"

    agent, sleeper = Agent(), Sleeper(session)
    agent.session.call("terminal", {"command": sleeper.command, "background": True})
    gc.collect()
    assert agent.session.call("name")["result"] == "agent"
    eventually(sleeper.runs)
    del agent
    gc.collect()
    eventually(lambda: not sleeper.runs())
