"""Several targets."""

import gc

import pytest

import errand


def test_a_view_acts_on_its_target_and_the_policy_sees_it(tmp_path):
    seen = []
    there = {"backend": "local", "cwd": str(tmp_path), "auto_source_bashrc": False}
    session = errand.Session(
        overrides={"targets": {"there": there}},
        policy=lambda call: seen.append(call.target),
    )
    assert session.targets == ["default", "there"]
    with pytest.raises(ValueError, match="default, there"):
        session.on("gpu")
    session.write_bytes("from-default", b"1")
    copy = {"source": "from-default", "destination": "a", "destination_on": "there"}
    assert session.call("copy_files", copy)["files"] == 1
    view = session.on("there")
    del session
    gc.collect()
    with view:
        assert view.backend == "local"
        assert view.exec(["cat", "a"]).stdout == b"1" == (tmp_path / "a").read_bytes()
        assert view.call("terminal", {"command": "ls"})["output"] == "a"
    assert seen == ["default", "there", "there"]
