"""What the frameworks' adapters share."""

import asyncio
import contextlib
import itertools
import subprocess
from collections.abc import Iterator
from typing import Any

from ._session import AsyncSession
from ._types import Completed, Error

# These have no sandbox to throw away: all sessions share the account's files.
SHARED_BACKENDS = ("local", "ssh")
# An evaluation's image is run as `docker run` would. With no config at all, it is not this machine.
FOR_EVALUATIONS = {"terminal.backend": "docker", "terminal.container_mode": "run"}
# A framework's own Docker environment also reads no login files, and has no limits but the task's.
FOR_TASKS = {
    **FOR_EVALUATIONS,
    "terminal.auto_source_bashrc": False,
    "terminal.container_cpu": 0,
    "terminal.container_memory": 0,
    "terminal.docker_pids_limit": 0,
}
# The most bytes of each stream that an adapter holds, if its framework names no limit.
MAX_OUTPUT = 16 << 20


def image_settings(image: str | None) -> dict[str, Any]:
    """Names one image to whichever backend is configured."""
    if not image:
        return {}
    backends = ("docker", "confined", "kubernetes", "daytona", "modal")
    is_for_apptainer = "://" in image or image.startswith(("/", ".", "~")) or image.endswith(".sif")
    return {
        **{f"terminal.{backend}_image": image for backend in backends},
        "terminal.singularity_image": image if is_for_apptainer else f"docker://{image}",
    }


def works_on_a_project(session: AsyncSession) -> bool:
    """Whether it confines commands to a directory of the host, and so needs one of its own."""
    return session.backend == "confined" and not session.has_own_files


def need_own_files(session: AsyncSession, what: str) -> None:
    """Refuses a backend that would run on an account's files, in place of an image."""
    if not session.has_own_files:
        raise Error(
            f"{what} needs a sandbox with its own filesystem, and the {session.backend} backend is "
            "none: use docker, or confined with terminal.confined_image",
            "unsupported",
        )


async def running_services(session: AsyncSession) -> dict[str, AsyncSession]:
    """Starts a Compose project, and gives its services that have not ended, the main one first."""
    await session.stat(".")

    async def runs(service: AsyncSession) -> bool:
        try:
            return bool(await service.stat("."))
        except Error as why:
            if "is not running" in str(why):
                return False
            raise

    # A config's own `targets` are no part of the task.
    others = [it for it in map(session.on, session.targets[1:]) if it.service and session.service]
    answers = await asyncio.gather(*map(runs, others))
    running = [session, *itertools.compress(others, answers)]
    return {it.service or "default": it for it in running}


def remove_from_the_host(directory: str) -> None:
    """Commands may have left read-only directories there."""
    script = 'chmod -R u+rwx -- "$1"; rm -rf -- "$1"'
    subprocess.run(["sh", "-c", script, "sh", directory], check=True, capture_output=True)


def shell_code(done: Completed) -> int:
    """As a shell gives it: 128 and the number for a signal."""
    return 128 - done.exit_code if done.exit_code < 0 else done.exit_code


def text(output: bytes) -> str:
    return output.decode(errors="replace")


def in_a_shell(command: str) -> list[str]:
    """With bash, or with sh where there is none."""
    choose = 'command -v bash >/dev/null && exec bash -c "$1"; eval "shift; $1"'
    return ["sh", "-c", choose, "sh", command]


@contextlib.contextmanager
def unreachable_as(exception: type[Exception]) -> Iterator[None]:
    try:
        yield
    except Error as why:
        if why.kind in ("backend_lost", "backend_unavailable", "interrupted"):
            raise exception(str(why)) from why
        raise
