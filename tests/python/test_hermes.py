"""The plug-in, in the real Hermes Agent."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

import errand

sys.path.append(str(Path(__file__).parents[2] / "benches"))
from hermes_chat import OFFLINE, PLUG_IN, chat

VENV = Path(os.environ["ERRAND_TEST_CACHE"]) / "hermes"
DOCKER = json.loads(Path(os.environ["ERRAND_CONFIG"]).read_text())["terminal"]
LOCAL = {"backend": "local", "auto_source_bashrc": False}
# Hermes refuses this whatever its settings, and it would do no harm if it ran.
BLOCKED = "touch ran; mkfs.ext4 /dev/no-such-disk"


@pytest.fixture
def env(tmp_path):
    kept = ("PATH", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "ERRAND_BINARY", "DOCKER_HOST")
    return {name: os.environ[name] for name in kept if name in os.environ} | {"HOME": str(tmp_path)}


@pytest.fixture
def searxng():
    class Search(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"results": [{"title": "Hit", "url": "http://example.com/"}]}')

    with HTTPServer(("127.0.0.1", 0), Search) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def script(code):
    return "execute_code", {"code": f"from hermes_tools import *\n{code}"}


def test_errand_serves_hermes_on_its_docker_settings(tmp_path, env, searxng):
    project = tmp_path / "project"
    project.mkdir()
    (project / "a.txt").write_text("one\n")
    own = {"docker_volumes": [f"{project}:/data"], "cwd": "/data", "container_disk": 0}
    own |= {"docker_persist_across_processes": False, "docker_orphan_reaper": False}
    calls = [
        ("patch", {"path": "a.txt", "old_string": "one", "new_string": "two"}),
        script("print({read_file('a.txt')['content'] for _ in range(20)})"),
        script("print(web_search('a')['data']['web'][0]['title'])"),
        ("terminal", {"command": BLOCKED}),
        script(f"print(terminal({BLOCKED!r})['error'])"),
        ("terminal", {"command": "echo sk-ant-api03-" + "a1B2" * 12 + "; cat /proc/$PPID/comm"}),
        ("write_file", {"path": "/etc/hosts", "content": ""}),
    ]
    config = {"terminal": DOCKER | own, "plugins": PLUG_IN, "web": {"backend": "searxng"}}
    config["targets"] = {"host": {"backend": "local"}}
    try:
        record = chat(VENV, tmp_path, config, env | {"SEARXNG_URL": searxng}, calls)
    finally:
        errand.Session().destroy()
    patched, reads, found, direct, scripted, secret, system = (
        json.JSONDecoder().raw_decode(result)[0] for result in record.results
    )
    assert patched["strategy"] == "exact" and (project / "a.txt").read_text() == "two\n"
    assert (reads["output"], reads["tool_calls_made"]) == ("{'1|two'}\n", 20)
    assert found["output"] == "Hit\n"
    assert direct["status"] == "blocked" and "hardline" in direct["error"]
    assert "hardline" in scripted["output"] and not (project / "ran").exists()
    assert "a1B2" * 3 not in secret["output"] and secret["output"].endswith("errand-super")
    assert "sensitive system path" in system["error"]
    for name in ("terminal", "execute_code"):
        assert "errand-test:debian" in record.tools[name]["description"]
        assert "on" not in record.tools[name]["parameters"]["properties"]


def test_interrupts_notifications_approvals_and_tasks_work(tmp_path, env):
    home, project = tmp_path / "home", tmp_path / "project"
    home.mkdir()
    project.mkdir()
    config = {"terminal": LOCAL, "plugins": PLUG_IN, "approvals": {"mode": "manual"}}
    (home / "config.yaml").write_text(json.dumps(config))
    argv = [VENV / "bin/python", Path(__file__).with_name("inside_hermes.py")]
    subprocess.run(argv, env=env | OFFLINE | {"HERMES_HOME": str(home)}, cwd=project, check=True)


def test_a_later_release_gets_a_backend_for_its_own_tools(tmp_path, env):
    own = {"HERMES_HOME": str(tmp_path), "TERMINAL_ENV": "docker"}
    own["ERRAND_CONFIG"] = os.environ["ERRAND_CONFIG"]
    argv = [VENV / "bin/python", Path(__file__).with_name("later_hermes.py")]
    subprocess.run(argv, env=env | OFFLINE | own, cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    "version, plugins, said",
    [
        ("0.23.5", PLUG_IN, "this is 0.23.5"),
        ("0.19.0", {"enabled": ["errand"]}, "allow_tool_override"),
    ],
)
def test_a_refusal_is_clear_and_leaves_hermes_working(tmp_path, env, version, plugins, said):
    # Only this release can be installed, so it poses as another.
    (tmp_path / "path").mkdir()
    posing = f"import hermes_cli; hermes_cli.__version__ = {version!r}"
    (tmp_path / "path/sitecustomize.py").write_text(posing)
    env["PYTHONPATH"] += f":{tmp_path}/path"
    record = chat(
        VENV,
        tmp_path,
        {"terminal": LOCAL, "plugins": plugins},
        env,
        [("terminal", {"command": "echo on"})],
    )
    assert "errand's plug-in is off" in record.stderr and said in record.stderr
    assert json.loads(record.results[0])["output"] == "on"
    assert "Commands run on the user's own" not in record.tools["terminal"]["description"]
