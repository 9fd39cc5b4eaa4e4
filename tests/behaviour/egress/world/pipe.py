"""Prints what odd servers and odd clients come to. It uses the proxy as its argument says."""

import os
import socket
import ssl
import sys
import time
import urllib.parse

WAY = sys.argv[1]
PROXY = urllib.parse.urlsplit(os.environ.get("https_proxy", ""))


def start(path, body=b""):
    line = socket.create_connection(
        ("site.test", 9000) if WAY == "name" else ("127.0.0.1", PROXY.port)
    )
    if WAY == "tunnel":
        line.sendall(b"CONNECT site.test:9000 HTTP/1.1\r\n\r\n")
        line.recv(100)
    origin = "http://site.test:9000" if WAY == "proxy" else ""
    line.sendall(
        f"PUT {origin}{path} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    )
    return line


def rest(line):
    got = b""
    try:
        for piece in iter(lambda: line.recv(65536), b""):
            got += piece
    except OSError as error:
        return got, type(error).__name__
    return got, "end"


for path in "/reset", "/many", "/folded", "/ancient", "/silent", '/q?a=<"b">&c={`}':
    print(path, *rest(start(path)))
line = start("/half", b"abc")
line.shutdown(socket.SHUT_WR)
print("half-closed", *rest(line))
if WAY != "proxy":
    line = start("/listen")
    print("still open", *rest(line))
    line.sendall(b"after the end")
    line.close()
    time.sleep(0.5)
if WAY == "name":
    for first in b"\x15", (790).to_bytes(4, "little") + bytes(8):
        line = socket.create_connection(("site.test", 9000))
        line.sendall(first)
        print("binary", *rest(line))

# A secret's host is read as HTTP, so only what that means must be the same.
for path in "/reset", "/many", "/folded":
    line = socket.create_connection(("secret.test", 9443))
    line = ssl.create_default_context().wrap_socket(line, server_hostname="secret.test")
    line.sendall(f"GET {path} HTTP/1.1\r\nHost: secret.test\r\nConnection: close\r\n\r\n".encode())
    got, end = rest(line)
    print(path, got.lower().count(b"x-"), got.endswith(b"\r\n\r\nok"), b"the start" in got)
