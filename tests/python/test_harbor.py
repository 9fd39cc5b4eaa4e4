"""Harbor's tasks get the same rewards through errand as in Harbor's own Docker environment."""

import json
import os
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from tasks import CHECK, TASKS, Task

ERRAND = "errand.harbor:ErrandEnvironment"
TERMINAL = json.loads(Path(os.environ["ERRAND_CONFIG"]).read_text())["terminal"]


def write(directory, task, solution, settings="", check=CHECK):
    task.write_environment(directory / "environment", "docker-compose.yaml")
    (directory / "instruction.md").write_text("Put the answer in /tmp/out.\n")
    (directory / "task.toml").write_text(settings)
    reward = f"if {check}; then echo 1; else echo 0; fi >/logs/verifier/reward.txt"
    for name, script in (("solution/solve.sh", solution), ("tests/test.sh", reward)):
        (directory / name).parent.mkdir()
        (directory / name).write_text(f"#!/bin/bash\n{script}\n")


def run(tasks, environment, *flags):
    """Each task's reward for its own solution, or what went wrong."""
    jobs = tasks.parent / f"jobs-{os.urandom(4).hex()}"
    words = ["run", "--path", tasks, "--agent", "oracle", "--env", environment, "--jobs-dir", jobs]
    harbor = Path(sys.executable).with_name("harbor")
    env = os.environ | {"HOME": str(tasks.parent)}
    done = subprocess.run([harbor, *words, *flags], env=env, capture_output=True, text=True)
    results = [json.loads(file.read_text()) for file in jobs.glob("*/*/result.json")]
    assert results, done.stdout + done.stderr
    return {
        it["task_name"]: (
            it["exception_info"]["exception_message"]
            if it["exception_info"]
            else it["verifier_result"]["rewards"]["reward"]
        )
        for it in results
    }


def on(backend, tmp_path):
    file = tmp_path / f"{backend}.yaml"
    file.write_text(json.dumps({"terminal": TERMINAL | {"backend": backend}}))
    return "--ek", f"config={file}"


def test_the_rewards_are_those_of_harbors_own_environment(tmp_path):
    tasks, expected = tmp_path / "tasks", {}
    for name, task in TASKS.items():
        for kind, solution, reward in (("right", task.right, 1), ("wrong", task.wrong, 0)):
            write(tasks / f"{name}-{kind}", task, solution)
            expected[f"{name}-{kind}"] = reward
    assert run(tasks, ERRAND) == run(tasks, "docker") == expected

    confined = run(tasks, ERRAND, *on("confined", tmp_path))
    assert (confined["entrypoint-right"], confined["entrypoint-wrong"]) == (1, 0)
    assert "cannot honour" in confined["services-right"]


@pytest.fixture
def own_server():
    """The address of a server on port 80, since Harbor's lists name no port."""
    address = f"127.7.{os.urandom(1)[0]}.7"
    try:
        server = ThreadingHTTPServer((address, 80), SimpleHTTPRequestHandler)
    except PermissionError:
        pytest.skip("only root may listen on port 80")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield address
    server.shutdown()


def test_network_policies_hold_in_each_phase(tmp_path, own_server):
    """Harbor's own way to enforce these takes an image from a registry, so it is not compared."""
    policies = f"""
[environment]
network_mode = "no-network"
[agent]
network_mode = "allowlist"
allowed_hosts = ["{own_server}"]
[verifier]
network_mode = "no-network"
"""
    reach = f"python3 -c 'import urllib.request as r; r.urlopen(\"http://{own_server}\")'"
    for name in ("entrypoint", "services"):
        solution, check = f"{reach} && {{ {TASKS[name].right}; }}", f"{CHECK} && ! {reach}"
        write(tmp_path / "tasks" / name, TASKS[name], solution, policies, check)
    assert run(tmp_path / "tasks", ERRAND) == {"entrypoint": 1, "services": 1}


def test_a_prebuilt_image_gets_its_variables_and_never_runs_on_the_host(tmp_path):
    settings = """
[environment]
docker_image = "errand-test:debian"
workdir = "/opt"
env = {ANSWER = "42"}
[agent]
user = 1
"""
    solution = '[ "$PWD $(id -u)" = "/opt 1" ] && echo $ANSWER >/tmp/out'
    write(tmp_path / "tasks/image", Task("", ""), solution, settings)
    assert run(tmp_path / "tasks", ERRAND) == {"image": 1}
    assert "own filesystem" in run(tmp_path / "tasks", ERRAND, *on("local", tmp_path))["image"]
