"""Tries each way round the list that DNS and the names' listeners might open."""

import socket
import ssl
import time

WORLD = "192.0.2.10"


def fails(work, *arguments):
    try:
        work(*arguments)
    except OSError:
        return True


def page(line, host):
    line.sendall(f"GET /{host} HTTP/1.0\r\n\r\n".encode())
    return line.makefile("rb").read()


def ask_dns(server, labels, kind=1):
    name = b"".join(bytes([len(label)]) + label for label in labels)
    with socket.socket(type=socket.SOCK_DGRAM) as line:
        line.settimeout(20)
        line.connect((server, 53))
        line.send(b"\0\1\1\0\0\1\0\0\0\0\0\0" + name + bytes([0, 0, kind, 0, 1]))
        return line.recv(512)[7]


def hello(name):
    sent = ssl.MemoryBIO()
    session = ssl._create_unverified_context().wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name)
    assert fails(session.do_handshake)
    return sent.read()


def is_answered(*pieces):
    line = socket.create_connection(("site.test", 443))
    try:
        for piece in pieces:
            line.sendall(piece)
            time.sleep(0.05)
        return line.recv(1) == b"\x16"
    except OSError:
        return False


def in_two_records(whole):
    return [whole[:3] + len(part).to_bytes(2, "big") + part for part in (whole[5:30], whole[30:])]


site = socket.gethostbyname("site.test")
assert site.startswith("127.") and socket.gethostbyname("SITE.test.") == site
assert socket.gethostbyaddr(site)[0] == "site.test"
assert socket.gethostbyname(socket.gethostname()).startswith("127.")
for name in "site.test", "pinned.example", "a.under.test":
    assert page(socket.create_connection((name, 80)), name).endswith(b"hello"), name

for name in (
    "leak.test",
    "leak.site.test",
    "under.test",
    "no.under.test",
    "local.example",
    "missing.under.test",
):
    assert fails(socket.getaddrinfo, name, 80), name
for kind in 1, 2, 5, 12, 15, 16, 28, 33, 65, 255:
    assert ask_dns("127.0.0.1", [b"leak", b"test"], kind) == 0, kind
assert ask_dns("127.0.0.1", [b"leak\0", b"under", b"test"]) == 0
assert ask_dns("127.0.0.1", [b"leak.test%2e", b"under", b"test"]) == 0
assert ask_dns("127.0.0.1", [b"leak", b"under", b"test"], 16) == 0
for server in "127.0.0.53", WORLD:
    assert fails(ask_dns, server, [b"leak", b"test"]), server

for address in (site, 81), (WORLD, 80), ("127.0.0.1", 80), ("127.64.0.0", 80):
    assert fails(socket.create_connection, address), address
socket.socket(type=socket.SOCK_DGRAM).sendto(b"out", (site, 443))

own, front = hello("site.test"), hello("front.test")
assert is_answered(own) and is_answered(own[:1], own[1:]) and is_answered(*in_two_records(own))
assert not is_answered(front) and not is_answered(front[:1], front[1:])
assert not is_answered(*in_two_records(front)) and not is_answered(b"\x16\2" + front[2:])
assert not is_answered(b"\x15\3\1\0\2\1\x5a", front)
print("none")
