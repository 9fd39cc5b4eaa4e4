"""A server of the test's own, at which the SDKs are pointed before they run."""

import json
import os
import re
import subprocess
from pathlib import Path

BINARY = os.environ["ERRAND_BINARY"]
TERMINAL = json.loads(Path(os.environ["ERRAND_CONFIG"]).read_text())["terminal"]
KEY = "e2b_" + os.urandom(20).hex()
# A call that names no server must fail, and never reach E2B's own.
NOWHERE = "http://127.0.0.1:1"
os.environ.update(E2B_API_URL=NOWHERE, E2B_SANDBOX_URL=NOWHERE, E2B_API_KEY=KEY)
for variable in ("http_proxy", "https_proxy", "all_proxy"):
    os.environ.pop(variable, None)
    os.environ.pop(variable.upper(), None)


class Server:
    def __init__(self, directory, *flags, key=KEY, terminal=(), **sections):
        self.config, self.log = directory / "server.yaml", directory / "server.log"
        own = {"sandbox": "errand-test-" + os.urandom(3).hex(), "container_persistent": True}
        self.terminal = TERMINAL | own | dict(terminal)
        self.config.write_text(json.dumps({"terminal": self.terminal, **sections}))
        self.flags, self.key, self.address = flags, key, "127.0.0.1:0"
        self.start()

    def start(self):
        """After a stop, it comes back at the same address."""
        argv = [BINARY, "-v", "--config", self.config, "serve", "--http", self.address, *self.flags]
        with self.log.open("a") as log:
            env = os.environ | {"ERRAND_API_KEY": self.key}
            self.process = subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=log)
        line = self.process.stdout.readline().decode()
        if not self.key:
            self.key, line = line.split()[-1], self.process.stdout.readline().decode()
        found = re.search(r"http://([\d.:]+),", line)
        assert found, self.log.read_text()
        self.address, self.url = found[1], f"http://{found[1]}"
        os.environ.update(E2B_API_URL=self.url, E2B_SANDBOX_URL=self.url, E2B_API_KEY=self.key)

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def errand(self, *words):
        return subprocess.check_output([BINARY, "--config", self.config, *words], text=True)

    def leavings(self):
        """The lines of its sandboxes in the backend's own list."""
        lines = self.errand("sandbox", "list").splitlines()
        return [it for it in lines if self.terminal["sandbox"] in it]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        from e2b import Sandbox

        try:
            while left := Sandbox.list(api_url=self.url, api_key=self.key).next_items():
                for it in left:
                    Sandbox.kill(it.sandbox_id, api_url=self.url, api_key=self.key)
        finally:
            self.process.terminate()
            self.process.communicate()
        log = self.log.read_text()
        assert self.process.returncode == 0 and "panicked" not in log and self.key not in log, log
