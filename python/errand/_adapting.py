"""What the frameworks' adapters share."""

import contextlib
import subprocess
from collections.abc import Iterator
from typing import Any

from ._types import Completed, Error

# These have no sandbox to throw away: all sessions share the account's files.
SHARED_BACKENDS = ("local", "ssh")
# This one works on a directory of the host, so a sandbox of its own needs a directory of its own.
CONFINED = "confined"
# An evaluation's image is run as it was built. With no config at all, it is not this machine.
FOR_EVALUATIONS = {"terminal.backend": "docker", "terminal.container_mode": "image"}
# The most bytes of each stream that an adapter holds, if its framework names no limit.
MAX_OUTPUT = 16 << 20


def image_settings(image: str | None) -> dict[str, Any]:
    """Names one image to whichever backend is configured."""
    if not image:
        return {}
    backends = ("docker", "kubernetes", "daytona", "modal")
    is_for_apptainer = "://" in image or image.startswith(("/", ".", "~")) or image.endswith(".sif")
    return {
        **{f"terminal.{backend}_image": image for backend in backends},
        "terminal.singularity_image": image if is_for_apptainer else f"docker://{image}",
    }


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
