"""Waits on conditions, sleeps that can be found among a target's processes, and a picture."""

import random
import struct
import subprocess
import time
import zlib


def eventually(holds):
    deadline = time.monotonic() + 120
    while not (value := holds()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


class Sleeper:
    def __init__(self, observer):
        self.observer = observer
        self.seconds = f"600.{random.randrange(10**9)}"
        self.command = f"echo up; setsid sleep {self.seconds} & wait"

    def runs(self):
        # A confined session sees no process of another's. This machine sees those of both.
        look = ["sh", "-c", "cat /proc/[0-9]*/cmdline"]
        here = subprocess.run(look, capture_output=True, check=False)
        listing = self.observer.exec(look).stdout + here.stdout
        return f"sleep\0{self.seconds}\0".encode() in listing


def png():
    """One black pixel."""
    head, pixels = struct.pack(">IIBBBBB", 1, 1, 8, 0, 0, 0, 0), zlib.compress(b"\0\0")
    chunks = (b"IHDR" + head, b"IDAT" + pixels, b"IEND")
    framed = (
        struct.pack(">I", len(it) - 4) + it + struct.pack(">I", zlib.crc32(it)) for it in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def read(session, path, **options):
    """What `read_file` shows, without the numbers, and its notice."""
    result = session.call("read_file", {"path": str(path), "limit": 2000, **options})
    assert "error" not in result, result
    lines = (line.partition("|")[2] for line in result["content"].split("\n"))
    return "\n".join(lines), result.get("notice", "")
