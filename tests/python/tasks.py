"""Tasks that score 0 unless their environment is as it was written, for Harbor and for Inspect."""

import shutil
from dataclasses import dataclass
from pathlib import Path

FILES = Path(__file__).parents[1] / "images/task"
FETCH = "python3 -c 'import sys, urllib.request as r; print(int(r.urlopen(sys.argv[1]).read()))'"
OFFLINE = """
services:
  main: {build: ., command: [sleep, infinity], init: true, network_mode: none, x-default: true}
"""


@dataclass
class Task:
    """Its check passes if /tmp/out holds 42."""

    right: str
    wrong: str
    compose: str | None = None

    def write_environment(self, directory, compose_name):
        directory.mkdir(parents=True)
        if self.compose:
            (directory / compose_name).write_text(self.compose)
            (directory / "Dockerfile").write_text("FROM errand-test:debian\n")
        else:
            for name in ("Dockerfile", "start.sh"):
                shutil.copy(FILES / name, directory)


CHECK = '[ "$(cat /tmp/out)" = 42 ]'
# No framework waits for what an entrypoint has started.
AWAIT = "for _ in $(seq 300); do nc -z oracle 8000 && break; sleep 0.1; done"
TASKS = {
    "entrypoint": Task(
        f"{AWAIT}; {FETCH} http://oracle:8000/answer | sudo tee /srv/own && cp /srv/own /tmp/out",
        "cp /srv/answer /srv/own && cp /srv/own /tmp/out",
    ),
    "services": Task(
        f"{FETCH} http://db/answer >/tmp/out",
        "cp /srv/answer /tmp/out",
        (FILES / "compose.yaml").read_text().replace("image: errand-test:debian", "build: .", 1),
    ),
    "offline": Task(
        "ls /sys/class/net/eth0 || echo 42 >/tmp/out",
        "ls /sys/class/net/eth0 && echo 42 >/tmp/out",
        OFFLINE,
    ),
}
