"""The OpenAI Agents SDK's own loop, with a scripted model, edits, stops and resumes."""

import asyncio
import io
import json
import os
from pathlib import Path

import pytest
from agents import RunConfig, Runner, RunState, function_tool
from agents.sandbox import LocalSnapshotSpec, Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.entries import File
from agents.sandbox.errors import ExecTimeoutError, InvalidManifestPathError
from agents.testing import ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall

import errand
from errand.openai_agents import ErrandSandboxClient, ErrandSandboxOptions

TERMINAL = json.loads(Path(os.environ["ERRAND_CONFIG"]).read_text())["terminal"]
OPTIONS = ErrandSandboxOptions(image="errand-test:debian")
MANIFEST = Manifest(entries={"sum.py": File(content=b"print(1 + 1)\n")})
PATCH = (
    "*** Begin Patch\n*** Update File: sum.py\n@@\n-print(1 + 1)\n+print(6 * 7)\n*** End Patch\n"
)


@pytest.fixture(params=["docker", "confined"])
def config(request):
    return {"terminal": TERMINAL | {"backend": request.param}}


def shell(call_id, command, **more):
    return [function_call("exec_command", {"cmd": command, **more}, call_id=call_id)]


@function_tool(needs_approval=True)
def publish() -> str:
    """Stops the run until a person agrees."""
    return "published"


def test_a_run_edits_stops_and_resumes(config, tmp_path):
    edit = ResponseCustomToolCall(
        type="custom_tool_call", name="apply_patch", input=PATCH, call_id="edit"
    )
    typed = {"session_id": 1000, "chars": "python3 sum.py; exit\n", "yield_time_ms": 30_000}
    steps = [
        [edit],
        shell("note", "echo kept >note"),
        [function_call("publish", {}, call_id="ask")],
        shell("open", "sh", tty=True, yield_time_ms=250),
        [function_call("write_stdin", typed, call_id="type")],
        shell("read", "cat note"),
        [assistant_message("Done.")],
    ]
    agent = SandboxAgent(
        name="coder", model=ScriptedModel(steps), default_manifest=MANIFEST, tools=[publish]
    )

    def settings():
        snapshot, client = LocalSnapshotSpec(base_path=tmp_path), ErrandSandboxClient(config)
        sandbox = SandboxRunConfig(client=client, options=OPTIONS, snapshot=snapshot)
        return RunConfig(sandbox=sandbox, tracing_disabled=True)

    async def main():
        stopped = await Runner.run(agent, "Mend it.", run_config=settings())
        state = await RunState.from_string(agent, stopped.to_state().to_string())
        state.approve(state.get_interruptions()[0])
        return await Runner.run(agent, state, run_config=settings())

    result = asyncio.run(main())
    said = {it["call_id"]: it["output"] for it in result.to_input_list() if "output" in it}
    assert result.final_output == "Done."
    assert "42" in said["type"] and "exited with code 0" in said["type"], said
    assert said["read"].rstrip().endswith("kept"), said
    assert not [name for name in errand.Session(config).sandboxes() if name.startswith("agents-")]


def test_a_session_that_is_not_deleted_resumes_with_all_its_files(config):
    async def main():
        client = ErrandSandboxClient(config)
        async with await client.create(manifest=MANIFEST, options=OPTIONS) as first:
            await first.exec("echo 1 >/opt/tool; ln -s /etc out")
            await first.write(Path("a/b"), io.BytesIO(b"\0\xff"))
            with pytest.raises(InvalidManifestPathError):
                await first.read(Path("out/passwd"))
            with pytest.raises(ExecTimeoutError):
                await first.exec("sleep 600", timeout=0.2)
            assert (await first.exec("id -un", user="daemon")).stdout == b"daemon\n"
        stored = json.loads(json.dumps(client.serialize_session_state(first.state)))
        second = await client.resume(client.deserialize_session_state(stored))
        try:
            await second.start()
            assert (await second.exec("cat /opt/tool a/b")).stdout == b"1\n\0\xff"
        finally:
            await client.delete(second)

    asyncio.run(main())
