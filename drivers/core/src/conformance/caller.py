"""Calls a mailbox in the way that its argument names, and prints what came of it."""

import os
import sys
import threading

from client import Mailbox

MAILBOX = Mailbox(os.path.dirname(os.path.abspath(__file__)))


def in_turn() -> None:
    for request in (b"abc", b"\0\n\xff", bytes(range(256)) * 8192):
        print(MAILBOX.call(request) == request[::-1])


def together() -> None:
    right = []

    def call(request: bytes) -> None:
        right.append(MAILBOX.call(request) == request[::-1])

    threads = [threading.Thread(target=call, args=(b"call %d" % n,)) for n in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    print(sum(right))


def refused() -> None:
    print(MAILBOX.call(b"drop"), MAILBOX.call(bytes(int(sys.argv[2]) + 1)), MAILBOX.call(b"ab"))


{"in_turn": in_turn, "together": together, "refused": refused}[sys.argv[1]]()
