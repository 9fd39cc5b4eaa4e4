"""Runs a relay over stdin and stdout, for a target with no resident guest.

Each way, a frame is a ticket and a length, of four big-endian bytes each, and that many bytes.
"""

import os
import select
import struct
import sys

from relay import Relay

HEADER = struct.Struct(">II")


def receive(count: int) -> bytes:
    parts = []
    while count:
        part = os.read(0, min(count, 1 << 20))
        if not part:
            sys.exit()
        parts.append(part)
        count -= len(part)
    return b"".join(parts)


def main(run_dir: str, ready: str) -> None:
    relay = Relay(run_dir)
    output = sys.stdout.buffer
    output.write(b"\x1e" + ready.encode() + b"\n")
    while True:
        for ticket, request in iter(relay.take, None):
            output.write(HEADER.pack(ticket, len(request)))
            output.write(request)
        output.flush()
        readable = select.select([0, relay.bell] if relay.is_listening() else [0], [], [])[0]
        if relay.bell in readable:
            relay.listen()
        if 0 in readable:
            ticket, length = HEADER.unpack(receive(HEADER.size))
            relay.answer(ticket, receive(length))


main(*sys.argv[1:])
