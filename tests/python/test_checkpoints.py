"""Checkpoints and forks."""

import subprocess
import sys
from datetime import datetime, timezone
from pathlib import Path

import pytest

import errand

ON = {"checkpoints.enabled": True}


def test_changes_are_seen_restored_and_undone():
    with errand.Session(overrides=ON) as session:
        session.write_bytes("a", b"1\n")
        began = datetime.now(timezone.utc).replace(microsecond=0)
        start = session.checkpoint("start")
        assert start.label == "start" and start.time >= began
        assert session.call("terminal", {"command": "echo 2 >a"})["changes"] == {"modified": ["a"]}
        assert session.checkpoints()[0].changes == errand.Changes(modified=["a"])
        assert session.diff() == session.diff(start) and session.diff().endswith("-1\n+2\n")
        session.write_bytes("a", b"3\n")
        with pytest.raises(errand.Error) as conflict:
            session.undo()
        assert conflict.value.kind == "changed"
        restored = session.restore(start)
        assert session.read_bytes("a") == b"1\n"
        assert session.diff(start, restored.previous).endswith("-1\n+3\n")
        assert session.undo().undone == f"restore {start.id}"
        with pytest.raises(FileNotFoundError):
            session.restore("nothing")


def test_a_run_is_reviewed_and_reverted_in_parts():
    with errand.Session(overrides={**ON, "terminal.container_persistent": False}) as session:
        session.write_bytes("a", b"1\n")
        session.exec(["sh", "-c", "echo 1 >b; mkdir node_modules"])
        session.call("terminal", {"command": "echo 1 >c; touch node_modules/x"})
        call, run, write = session.checkpoints()[:3]
        assert [it.cause for it in (call, run, write)] == ["call", "exec", "owner"]
        assert call.changes == errand.Changes(added=["c"], not_held=["node_modules/x"])
        assert session.diff("start", paths="b", stat=True) == "b | +1 -0\n1 changed, +1 -0\n"
        undone = session.undo(write)
        assert undone.complete and undone.changes.deleted == ["a"] and len(undone.passed) == 2
        assert session.restore("start", paths=[Path("b")]).changes.deleted == ["b"]
        undone = session.undo(call)
        assert not undone.complete and undone.kept[0].startswith("node_modules/x")
        named = session.checkpoint("mine")
        session.remove_checkpoint(named)
        assert named.id not in [it.id for it in session.checkpoints()]


def test_a_fork_has_the_tools_and_the_policy_and_outlives_its_parent():
    def word() -> str:
        """Gives a word."""
        return "hello"

    def policy(call):
        return call.tool != "patch"

    with errand.Session(tools=[word], policy=policy, overrides=ON) as session:
        session.call("terminal", {"command": "echo held >b; X=1"})
        with pytest.raises(errand.Error, match="files of its own"):
            session.fork(overrides={"terminal.backend": "local"})
        fork = session.fork()
    with fork:
        assert fork.call("terminal", {"command": "echo $X $(cat b)"})["output"] == "1 held"
        assert fork.call("word") == {"result": "hello"}
        assert fork.call("patch", {"path": "b"})["error_kind"] == "denied"


def test_the_example_keeps_the_fix_that_passes():
    example = Path(__file__).parents[2] / "examples/three_fixes.py"
    output = subprocess.check_output([sys.executable, example], text=True)
    assert (output.count("passes:"), output.count("fails:")) == (1, 2)
    assert "\n+    return sum(sorted(values)" in output


def test_a_copy_is_reviewed_applied_and_discarded(tmp_path):
    (tmp_path / "a").write_text("1\n")
    here = {"terminal.backend": "local", "terminal.cwd": str(tmp_path)}
    with errand.Session(overrides={**here, "terminal.workspace": "copy"}) as agent:
        agent.call("terminal", {"command": "echo 2 >a; echo {} >.mcp.json"})
        (copy,) = agent.workspaces()
        assert copy.in_use and copy.has_work and copy.changes.modified == ["a"]
        assert agent.workspace_diff(copy, paths="a").endswith("-1\n+2\n")
        assert (tmp_path / "a").read_text() == "1\n"
        applied = agent.apply_workspace(copy)
        assert not applied.complete and applied.protected == copy.protected != []
        assert agent.undo().undone == f"apply {copy.name}"
        assert agent.apply_workspace(copy, confirmed=".mcp.json").kept == "a session is using it"
    assert (tmp_path / "a").read_text() == "2\n" and (tmp_path / ".mcp.json").exists()
    with errand.Session(overrides=here) as owner:
        assert not owner.workspace(copy.name).has_work
        owner.discard_workspace(copy)
        with pytest.raises(FileNotFoundError):
            owner.workspace_diff(copy)
