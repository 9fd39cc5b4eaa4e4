"""What a target holds of one job that outlives errand. Its directory is the working directory.

record.json  what the job is; written once
end          spaces, over which the end is written, so that a full disk cannot lose it
log.N        the output from its byte N on; the last two are kept
input        a FIFO, until the input is closed
control      the keeper's socket, while the job runs
killed       made before a job that has lost its keeper is killed
seen         made by errand once it has reported the end
"""

import json
import os
import socket
import subprocess

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FORMAT = 1
SEGMENT = 1 << 20
END_SIZE = 200
# What is sent to the keeper's socket.
KILL, CLOSE_INPUT = b"k", b"c"


def create(name: str, content: bytes = b"") -> int:
    fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    if os.write(fd, content) < len(content):
        raise OSError(f"there is no room for {name}")
    return fd


def load(name: str) -> "Any":
    """None if the file is missing, blank or damaged."""
    try:
        with open(name, encoding="utf-8") as file:
            found = json.load(file)
    except (FileNotFoundError, ValueError):
        return None
    return found if isinstance(found, dict) else None


def write_end(end: "dict[str, object]") -> None:
    with open("end", "r+b", 0) as file:
        file.write(json.dumps(end).encode().ljust(END_SIZE))


def segments() -> "list[int]":
    numbers = [name[4:] for name in os.listdir(".") if name.startswith("log.")]
    return sorted(int(number) for number in numbers if number.isdigit())


def connect() -> "socket.socket | None":
    """None if no keeper listens."""
    keeper = socket.socket(socket.AF_UNIX)
    try:
        keeper.connect("control")
    except (FileNotFoundError, ConnectionRefusedError):
        keeper.close()
        return None
    return keeper


def boot() -> str:
    """It differs between machines, and after a restart. It is empty where there is no /proc."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except OSError:
        return ""


def identity(pid: int) -> str:
    """What tells the live process `pid` from any other with that number. Empty if there is none."""
    try:
        if not os.path.exists("/proc/self/stat"):
            argv = ["/bin/ps", "-o", "lstart=", "-p", str(pid)]
            return subprocess.check_output(argv, env={"TZ": "UTC"}).decode().strip()
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        if fields[0] == b"Z":
            return ""
        return f"{boot()} {os.readlink('/proc/self/ns/pid')} {int(fields[19])}"
    except (OSError, IndexError, subprocess.CalledProcessError):
        return ""


def leader_lives(record: "Any") -> bool:
    return bool(record["identity"]) and identity(record["pid"]) == record["identity"]
