"""Each framework's own loop, with a scripted model, mends the project of the image `dev`."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import errand

FIX = r"sed -i 's/\[1:]//' stock.py && python -m unittest"
IMAGE_MODE = {"terminal.container_mode": "image", "terminal.container_persistent": False}


def test_inspect_eval_solves_twenty_samples(session):
    shutil.copy(Path(__file__).with_name("inspect_task.py"), ".")
    inspect = Path(sys.executable).with_name("inspect")
    flags = "--display none --log-dir logs --log-format json --max-sandboxes 20 --max-samples 20"
    subprocess.run([inspect, "eval", "inspect_task.py", *flags.split()], check=True)
    [file] = Path("logs").glob("*_mend_*.json")
    log = json.loads(file.read_text())
    assert log["status"] == "success", log.get("error")
    assert log["results"]["completed_samples"] == 20
    assert log["results"]["scores"][0]["metrics"]["accuracy"]["value"] == 1
    name = json.loads(Path(os.environ["ERRAND_CONFIG"]).read_text())["terminal"]["sandbox"]
    assert name not in session.sandboxes()


def test_mini_swe_agent_submits_a_fix():
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.environments import get_environment
    from minisweagent.models.test_models import DeterministicModel, make_output

    commands = ["python -m unittest", "echo up; sleep 600", FIX]
    commands.append("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; git diff")
    model = DeterministicModel(outputs=[make_output("", [{"command": it}]) for it in commands])
    environment = get_environment(
        {
            "environment_class": "errand.mini_swe_agent.ErrandEnvironment",
            "image": "errand-test:dev",
            "timeout": 20,
        }
    )
    agent = DefaultAgent(
        model,
        environment,
        system_template="On {{system}}.",
        instance_template="{{task}}",
        cost_limit=0,
    )
    end = agent.run("Mend it.")
    environment.cleanup()
    assert end["exit_status"] == "Submitted" and "+    return sum(prices)" in end["submission"]
    said = str(agent.serialize())
    assert all(it in said for it in ("On Linux.", "5 != 6", "timeout of 20", "ErrandEnvironment"))


def test_a_deep_agent_runs_commands():
    from deepagents import create_deep_agent
    from langchain_core.language_models.fake_chat_models import FakeMessagesListChatModel
    from langchain_core.messages import AIMessage

    from errand.deepagents import ErrandSandbox

    class Scripted(FakeMessagesListChatModel):
        def bind_tools(self, *_, **__):
            return self

    call = {"name": "execute", "args": {"command": FIX}, "id": "1"}
    model = Scripted(responses=[AIMessage("", tool_calls=[call]), AIMessage("Done.")])
    with errand.Session(overrides=IMAGE_MODE) as session:
        agent = create_deep_agent(model, backend=ErrandSandbox(session))
        assert "OK" in agent.invoke({"messages": ["Mend it."]})["messages"][-2].content


def test_a_pydantic_agent_has_a_workspace_that_lasts():
    from pydantic_ai import Agent, RunContext
    from pydantic_ai.workspaces import WorkspaceRef

    from errand.pydantic_ai import ErrandWorkspace, ErrandWorkspaceBackend

    agent, refs = Agent("test", capabilities=[ErrandWorkspace()]), []

    @agent.tool
    async def count(ctx: RunContext) -> str:
        done = await ctx.workspace.run("echo >>runs; wc -l <runs", shell=True)
        refs.append(ctx.workspace.ref)
        return done.stdout.strip()

    try:
        assert '"1"' in agent.run_sync("Count.").output
        assert '"2"' in agent.run_sync("Count.", workspace=refs[0]).output
    finally:
        asyncio.run(ErrandWorkspaceBackend(ref=refs[0]).destroy())
    with pytest.raises(ValueError):
        ErrandWorkspaceBackend(ref=WorkspaceRef(provider="errand", id="default"))
