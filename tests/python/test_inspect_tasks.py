"""Inspect's tasks get the same scores through errand as in Inspect's own Docker sandbox."""

import json
import os
from pathlib import Path
from unittest.mock import AsyncMock

import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import ComposeConfig, ComposeService, sandbox
from inspect_ai.util._sandbox.docker import prereqs
from tasks import CHECK, TASKS


def reply(messages, *_):
    """Runs the sample's input as a command."""
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm", "Done.")
    else:
        output = ModelOutput.for_tool_call("mockllm", "bash", {"command": messages[-1].text})
    # Otherwise the mock model downloads a tokenizer.
    output.usage = ModelUsage()
    return output


@scorer(metrics=[accuracy()])
def passes(check, name=None):
    async def score(state, target):
        return Score(value=int((await sandbox(name).exec(["sh", "-c", check])).success))

    return score


def evaluate(kind, commands, scorers=None, **sample):
    samples = [Sample(command, **sample) for command in commands]
    solver = [use_tools(bash(timeout=120)), generate()]
    task = inspect_ai.Task(samples, solver=solver, scorer=scorers or passes(CHECK), sandbox=kind)
    model = get_model("mockllm/model", custom_outputs=reply, memoize=False)
    [log] = inspect_ai.eval(task, model=model, display="none", log_dir=os.path.abspath("logs"))
    return log


def scores(log):
    assert log.status == "success", log.error
    return [score.value for sample in log.samples for score in sample.scores.values()]


def lay_out(name, tmp_path, monkeypatch):
    TASKS[name].write_environment(tmp_path / "task", "compose.yaml")
    monkeypatch.chdir(tmp_path / "task")
    return [TASKS[name].right, TASKS[name].wrong]


@pytest.mark.parametrize("name", TASKS)
def test_the_scores_are_those_of_inspects_own_sandbox(name, tmp_path, monkeypatch):
    solutions = lay_out(name, tmp_path, monkeypatch)
    # Inspect wants a newer engine than Debian 12 has, and conda-forge's Compose names no version.
    monkeypatch.setattr(prereqs, "validate_version", AsyncMock())
    assert scores(evaluate("errand", solutions)) == scores(evaluate("docker", solutions)) == [1, 0]


def test_a_dockerfile_runs_with_no_daemon_too_and_never_on_the_host(tmp_path, monkeypatch):
    solutions = lay_out("entrypoint", tmp_path, monkeypatch)
    terminal = json.loads(Path(os.environ["ERRAND_CONFIG"]).read_text())["terminal"]
    Path("errand.yaml").write_text(json.dumps({"terminal": terminal | {"backend": "confined"}}))
    assert scores(evaluate("errand", solutions)) == [1, 0]
    Path("errand.yaml").write_text("terminal: {backend: local}")
    assert "cannot honour" in evaluate("errand", solutions).error.message


def test_each_service_is_a_sandbox_and_sees_the_samples_metadata(tmp_path, monkeypatch):
    lay_out("services", tmp_path, monkeypatch)
    file = Path("compose.yaml")
    file.write_text(file.read_text().replace("${ANSWER", "${SAMPLE_METADATA_ANSWER"))
    checks = [passes("grep 7 /srv/answer", "db"), passes("ls /tmp/here", "main")]
    assert scores(evaluate("errand", ["touch here"], checks, metadata={"answer": 7})) == [1, 1]


def test_a_nul_in_a_command_is_the_models_mistake():
    service = ComposeService(image="errand-test:debian", command="sleep infinity")
    log = evaluate(("errand", ComposeConfig(services={"default": service})), ["echo a\0b"])
    assert scores(log) == [0] and "null" in log.samples[0].messages[2].error.message
