"""The backends under test. Each is made for the run, on this machine, and removed after it."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from agents import Errand, Hermes
from measure import Failure, run

ROOT = Path(__file__).resolve().parent.parent
IMAGE = "errand-test:debian"
ACCOUNT = "agent"
# The system's own programs: a version manager's shim costs more than all that is measured.
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"


@dataclass(frozen=True)
class Bench:
    """What was asked for, and where things are."""

    binary: Path
    cache: Path
    scratch: Path
    backends: list[str]
    rounds: int
    with_hermes: bool
    scale: int

    def directory(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="", dir=self.scratch))

    def name(self) -> str:
        """A new name for a sandbox, a container or a namespace."""
        return f"errand-bench-{os.urandom(4).hex()}"

    @property
    def env(self) -> dict[str, str]:
        """The environment of all that is measured: no config, and no login files of the user's."""
        env = {"PATH": SYSTEM_PATH, "HOME": str(self.scratch), "TMPDIR": str(self.scratch)}
        passed = {name: value for name, value in os.environ.items() if name.startswith("DOCKER_")}
        return {**env, **passed, "LANG": "C.UTF-8", "SHELL": program("bash")}


def program(name: str) -> str:
    found = shutil.which(name, path=SYSTEM_PATH)
    if not found:
        raise Failure(f"{name} is not in {SYSTEM_PATH}: install it")
    return found


def need(command: str) -> None:
    """Runs a setup script, or a function of scripts/needs.sh."""
    if subprocess.run(["bash", "-ec", f". scripts/needs.sh; {command}"], cwd=ROOT).returncode:
        raise Failure(f"the setup failed: {command}")


def prepare(group: str = "") -> None:
    """Gets the test images, and the system packages of a group of tests."""
    need(f"scripts/setup/00-packages.sh images {group}; scripts/setup/10-images.sh")


def await_success(*argv: str | Path) -> None:
    deadline = time.monotonic() + 60
    while subprocess.run(argv, capture_output=True).returncode and time.monotonic() < deadline:
        time.sleep(0.1)
    run(*argv)


@dataclass(frozen=True)
class Site:
    """One backend, and how each agent reaches it."""

    bench: Bench
    # Keys of `terminal`, which the two agents name alike.
    settings: dict[str, str]
    # Where `ssh` and `scp`, or `kubectl`, are set up to reach it.
    tools: Path | None = None
    sandboxes: list[str] = field(default_factory=list)

    def at_port(self, port: int) -> "Site":
        return replace(self, settings={**self.settings, "ssh_port": str(port)})

    def new_sandbox(self) -> str:
        self.sandboxes.append(self.bench.name())
        return self.sandboxes[-1]

    def command(self, sandbox: str, *more: str) -> list[str]:
        """The start of errand's command line. `more` are settings, as KEY=VALUE."""
        own = [f"terminal.{key}={value}" for key, value in self.settings.items()]
        own += [f"terminal.sandbox={sandbox}", *more]
        return [str(self.bench.binary), *(f"--set={setting}" for setting in own)]

    def errand(self, sandbox: str, *more: str) -> Errand:
        return Errand(self.command(sandbox, *more), self.bench.env, self.bench.directory())

    def hermes(self) -> Hermes:
        env = {f"TERMINAL_{key.upper()}": value for key, value in self.settings.items()}
        env["TERMINAL_ENV"] = env.pop("TERMINAL_BACKEND")
        if self.tools:
            env["PATH"] = f"{self.tools}:{SYSTEM_PATH}"
        return Hermes(self.bench.cache / "hermes", self.bench.env | env, self.bench.directory())

    def remove_sandboxes(self) -> None:
        if self.sandboxes:
            command = self.command("default")
            listed = json.loads(run(*command, "sandbox", "list", "--json", env=self.bench.env))
            if names := {found["name"] for found in listed} & set(self.sandboxes):
                run(*command, "sandbox", "rm", "--data", "--force", *names, env=self.bench.env)


def local(bench: Bench, _: ExitStack) -> Site:
    return Site(bench, {"backend": "local"})


def docker(bench: Bench, cleanup: ExitStack) -> Site:
    prepare()
    site = Site(bench, {"backend": "docker", "docker_image": IMAGE, "container_disk": "0"})
    cleanup.callback(site.remove_sandboxes)
    return site


def ssh(bench: Bench, cleanup: ExitStack) -> Site:
    """The tests' sshd, with SFTP for the sake of scp."""
    prepare("ssh")
    name, tools = bench.name(), bench.directory()
    script = (ROOT / "fixtures/src/targets/sshd.sh").read_text()
    server = ["sh", "-c", script, "sh", "openssh", ACCOUNT, "/bin/bash"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    server += [f"ListenAddress 127.0.0.1:{port}", "Subsystem sftp internal-sftp"]
    # As on a real server, no proxy carries the packets, and no overlay holds the written files.
    plain = ["--network=host", "--volume=/tmp", "--volume=/home"]
    run("docker", "run", "--detach", "--init", "--name", name, *plain, IMAGE, *server)
    cleanup.callback(run, "docker", "rm", "--force", "--volumes", name)
    await_success("docker", "exec", name, "test", "-d", "/run/sshd")
    key, config = tools / "key", tools / "config"
    key.touch(0o600)
    key.write_text(run("docker", "exec", name, "cat", "/client_key"))
    config.write_text(
        f"Port {port}\nUser {ACCOUNT}\nIdentityFile {key}\nIdentitiesOnly yes\nBatchMode yes\n"
        f"UserKnownHostsFile {tools}/known_hosts\nStrictHostKeyChecking accept-new\n"
    )
    # OpenSSH ignores HOME, and would otherwise read and write the user's own files.
    for client in ("ssh", "scp"):
        words = shlex.join([program(client), "-F", str(config)])
        (tools / client).write_text(f'#!/bin/sh\nexec {words} "$@"\n')
        (tools / client).chmod(0o700)
    await_success(tools / "ssh", "127.0.0.1", "true")
    login = {"ssh_host": "127.0.0.1", "ssh_port": port, "ssh_user": ACCOUNT, "ssh_key": str(key)}
    return Site(bench, {"backend": "ssh", "ssh_config": str(config), **login}, tools)


def singularity(bench: Bench, cleanup: ExitStack) -> Site:
    prepare()
    need("scripts/setup/30-apptainer.sh")
    installed = shutil.which("apptainer") or shutil.which("singularity")
    settings = {
        "backend": "singularity",
        "singularity_binary": installed or str(bench.cache / "apptainer/bin/apptainer"),
        "singularity_image": str(bench.cache / "debian.dir"),
        **dict.fromkeys(["container_cpu", "container_memory", "container_disk"], "0"),
    }
    site = Site(bench, settings)
    cleanup.callback(site.remove_sandboxes)
    return site


def kubernetes(bench: Bench, cleanup: ExitStack) -> Site:
    """A namespace of the cluster in ERRAND_TEST_CLUSTER, or of one that is started for it."""
    cluster = Path(os.environ.get("ERRAND_TEST_CLUSTER") or bench.directory())
    if not (cluster / "ready").exists():
        prepare("kubernetes")
        need("scripts/setup/60-kubernetes.sh")
        cleanup.callback(run, ROOT / "scripts/kubernetes/cluster", "down", cluster)
        run(ROOT / "scripts/kubernetes/cluster", "up", cluster)
    namespace = bench.name()
    run(cluster / "kubectl", "create", "namespace", namespace)
    cleanup.callback(run, cluster / "kubectl", "delete", "namespace", namespace, "--wait=false")
    await_success(cluster / "kubectl", "-n", namespace, "get", "serviceaccount", "default")
    settings = {
        "backend": "kubernetes",
        "kubernetes_kubeconfig": str(cluster / "kubeconfig"),
        "kubernetes_namespace": namespace,
        "kubernetes_image": f"localhost/{IMAGE}",
    }
    return Site(bench, settings, cluster)


MAKERS: dict[str, Callable[[Bench, ExitStack], Site]] = {
    maker.__name__: maker for maker in (local, docker, ssh, singularity, kubernetes)
}


@contextmanager
def site(bench: Bench, backend: str) -> Iterator[Site]:
    with ExitStack() as cleanup:
        yield MAKERS[backend](bench, cleanup)
