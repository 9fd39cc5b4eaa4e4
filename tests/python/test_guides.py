"""The README and the guides, run as they are printed.

A block is saved if the text before it ends with "as `FILE`:", or appended after "to `FILE`:". The
commands of a `console` block are run, and must print what it shows, where … is any text. An `sh`
block installs things or needs an account, and is left out.
"""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "benches"))
from hermes_chat import model_at, offline, scripted_model  # noqa: E402

CACHE = Path(os.environ["ERRAND_TEST_CACHE"])
TARGET = json.loads(Path(os.environ["ERRAND_CONFIG"]).read_text())["terminal"]
IMAGES = {"python:3.12-slim": "errand-test:debian", ": busybox": ": errand-test:busybox"}
BLOCK = re.compile(r"^(?:[^\n]*?(?:(as|to) `([^`\n]+)`:)?\n\n)?```(\w+)\n(.*?)^```$", re.M | re.S)
END = "\x1e"


class Reader:
    """A new user, with an empty home. `python` is that of Hermes's venv, which has `openai`."""

    def __init__(self, home):
        self.home = home
        (home / "bin").mkdir()
        (home / "bin/errand").symlink_to(os.environ["ERRAND_BINARY"])
        kept = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "ERRAND_BINARY", "DOCKER_HOST")
        self.env = {name: os.environ[name] for name in kept if name in os.environ}
        self.env |= {"HOME": str(home), "PATH": f"{home}/bin:/usr/local/bin:/usr/bin:/bin"}
        self.env["LANG"] = "C.UTF-8"
        if TARGET["backend"] == "docker":
            # By this name the tests find what they have left.
            self.env["TERMINAL_SANDBOX"] = TARGET["sandbox"]
        self.install("python", CACHE / "hermes/bin/python")

    def install(self, name, *argv):
        (self.home / "bin" / name).write_text(
            f'#!/bin/sh\nexec {shlex.join(map(str, argv))} "$@"\n'
        )
        (self.home / "bin" / name).chmod(0o755)

    def follow(self, page, changes=(), skip=()):
        """`changes` stand for what the tests lack, and `skip` names sections that others run."""
        sections = re.split(r"^(?=## )", (ROOT / page).read_text(), flags=re.M)
        kept = [it for it in sections if it.partition("\n")[0][3:] not in skip]
        assert len(kept) == len(sections) - len(skip)
        text = "".join(kept)
        for old, new in dict(changes).items():
            assert old in text
            text = text.replace(old, new)
        script, steps = [], []
        for how, file, language, body in BLOCK.findall(text):
            if file:
                redirect = ">" if how == "as" else ">>"
                script.append(f"mkdir -p $(dirname {file})")
                script.append(f"printf %s {shlex.quote(body)} {redirect}{file}")
            elif language == "console":
                for step in re.split(r"^\$ ", body, flags=re.M)[1:]:
                    command, _, shown = step.partition("\n")
                    script.append(f"{command}\necho {END}$?{END}")
                    steps.append((command, shown.strip()))
        done = subprocess.run(
            ["bash", "-c", "exec 2>&1 </dev/null\n" + "\n".join(script)],
            env=self.env,
            cwd=self.home,
            capture_output=True,
            text=True,
        )
        *parts, _ = done.stdout.split(END)
        assert steps
        for (command, shown), said, code in zip(steps, parts[::2], parts[1::2], strict=True):
            pattern = (
                re.escape(shown).replace("…\\\n", "…").replace("\\\n…", "…").replace("…", ".*")
            )
            assert re.fullmatch(pattern, said.strip(), re.S), f"$ {command}\n{said}"
            assert (code != "0") == shown.startswith("[error"), f"$ {command}\n{said}exit {code}"


@pytest.fixture
def reader(tmp_path):
    reader = Reader(tmp_path)
    # A socket's path is short.
    sessions = subprocess.check_output(["mktemp", "-d", "/tmp/guide.XXXXXX"], text=True).strip()
    reader.env["ERRAND_SESSIONS_DIR"] = sessions
    yield reader
    for file in Path(sessions).glob("*.sock"):
        subprocess.run([tmp_path / "bin/errand", "session", "close", file.stem], env=reader.env)
    subprocess.run(["rm", "-r", sessions], check=True)


def test_readme(reader):
    (reader.home / "examples").symlink_to(ROOT / "examples")
    reader.install(
        "claude", CACHE / "mcp-client/bin/python", Path(__file__).with_name("mcp_add.py")
    )
    reader.follow("README.md")
    readme, example = (ROOT / "README.md").read_text(), ROOT / "examples/rename.py"
    assert readme.partition("```python\n")[2].partition("```")[0] in example.read_text()
    argv = [reader.home / "bin/errand", "run", "--json", example]
    result = json.loads(subprocess.check_output(argv, env=reader.env))
    assert f"{result['tool_calls_made']} tool calls" in readme
    assert f"{len(result['output'])} bytes" in readme
    assert f"{result['tool_bytes_saved'] / 1000:.0f} KB" in readme


def test_sessions(reader):
    reader.follow("docs/sessions.md")


def test_coding_agent(reader):
    reader.install(
        "claude", CACHE / "mcp-client/bin/python", Path(__file__).with_name("mcp_add.py")
    )
    reader.follow("docs/guides/coding-agent.md")
    assert "echo from the client" in (reader.home / "errand-audit.jsonl").read_text()


def test_python_agent(reader):
    code = "from hermes_tools import orders; print(sum(orders('ann')['result']))"
    with scripted_model([("execute_code", {"code": code})]) as (url, record):
        reader.env |= {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "none", "MODEL": "any"}
        own = {"python:3.12-slim": "errand-test:debian"}
        reader.follow("docs/guides/python-agent.md", own)
    assert record.results == ["42\n"] and "orders" in record.tools


def test_evaluations_on_docker(reader):
    reader.follow("docs/guides/evaluations.md", IMAGES, skip=["Run it on Kubernetes"])


def test_evaluations_on_kubernetes(reader):
    reader.env["KUBECONFIG"] = TARGET["kubernetes_kubeconfig"]
    # The cluster has one small node.
    reader.env["TERMINAL_KUBERNETES_SCHEDULE_SECONDS"] = "120"
    namespace = json.loads(Path(reader.env["KUBECONFIG"]).read_text())["contexts"][0]["context"]
    own = {old: new.replace("errand-test", "localhost/errand-test") for old, new in IMAGES.items()}
    own[": agents"] = f": {namespace['namespace']}"
    reader.follow("docs/guides/evaluations.md", own, skip=["Run it on Docker"])


def test_remote_host_over_ssh(reader):
    (reader.home / ".ssh").mkdir()
    lines = ["Host gpu1", "HostName {ssh_host}", "Port {ssh_port}", "User {ssh_user}"]
    alias = "\n".join([*lines, "IdentityFile {ssh_key}"]).format(**TARGET)
    (reader.home / ".ssh/config").write_text(alias)
    reader.follow("docs/guides/remote-host.md", skip=["Inside Apptainer"])


def test_remote_host_in_apptainer(reader):
    reader.env["TERMINAL_SINGULARITY_BINARY"] = TARGET["singularity_binary"]
    page = "docs/guides/remote-host.md"
    train = (ROOT / page).read_text().partition("```python\n")[2].partition("```")[0]
    (reader.home / "train.py").write_text(train)
    own = {"docker://python:3.12-slim": TARGET["singularity_image"]}
    reader.follow(page, own, skip=["Name the host", "Start a long job", "Come back to it"])


def test_inside_hermes(reader):
    reader.install("hermes", CACHE / "hermes/bin/hermes")
    with scripted_model([("execute_code", {"code": "print(6 * 7)"})]) as (url, record):
        (reader.home / ".hermes").mkdir()
        (reader.home / ".hermes/config.yaml").write_text(f"model: {json.dumps(model_at(url))}\n")
        reader.env |= offline(url)
        reader.follow("docs/guides/hermes.md")
    result = json.JSONDecoder().raw_decode(record.results[0])[0]
    assert result["output"] == "42\n" and "tool_bytes_saved" in result


def test_code_interpreter(reader):
    (reader.home / "examples").symlink_to(ROOT / "examples")
    reader.install("python", CACHE / "e2b/bin/python")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    own = {"docker_build: examples/service": "confined_image: errand-test:template", "8700": port}
    reader.follow("docs/guides/code-interpreter.md", own)
