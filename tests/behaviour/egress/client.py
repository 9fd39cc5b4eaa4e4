"""For the tests' scripts, to speak to the proxy as a well-behaved client would not."""

import base64
import http.client
import os
import socket
import ssl
import urllib.error
import urllib.parse
import urllib.request

PROXY = urllib.parse.urlsplit(os.environ["https_proxy"])
PASS = "Basic " + base64.b64encode(f"{PROXY.username}:{PROXY.password}".encode()).decode()
BEARER = {"Authorization": "Bearer " + os.environ.get("API_TOKEN", "")}


def get(url, data=None, **headers):
    try:
        reply = urllib.request.urlopen(urllib.request.Request(url, data, headers))
    except urllib.error.HTTPError as error:
        reply = error
    return reply.status, reply.read().decode()


def raw(text, port=PROXY.port, credentials=PASS):
    """Sends a request's first line, and gives the connection and the reply's status."""
    line = socket.create_connection(("127.0.0.1", port))
    line.sendall(f"{text} HTTP/1.1\r\nProxy-Authorization: {credentials}\r\n\r\n".encode())
    return line, status_of(line)


def status_of(line):
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        head += line.recv(1) or b"HTTP/1.1 0 \r\n\r\n"
    return int(head.split()[1])


def tunnel(to, name=None):
    """With a name, it starts TLS and verifies nothing. An address is not sent as a name."""
    line, status = raw(f"CONNECT {to}")
    assert status == 200, status
    return (
        ssl._create_unverified_context().wrap_socket(line, server_hostname=name) if name else line
    )


def secure(to):
    return tunnel(to, to.split(":")[0])


def fails(work, *arguments):
    try:
        work(*arguments)
    except OSError:
        return True


def ask(line, target, **headers):
    connection = http.client.HTTPConnection("unused")
    connection.sock = line
    connection.request("GET", target, headers=headers)
    return connection.getresponse()


def websocket(line, target, host, **more):
    headers = {"Host": host, "Upgrade": "websocket", "Connection": "Upgrade", **more}
    headers |= {"Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==", "Proxy-Authorization": PASS}
    lines = [f"GET {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    line.sendall("\r\n".join([*lines, "", ""]).encode())
    assert status_of(line) == 101
    line.sendall(b"\x81\x84\0\0\0\0ping")
    frames, text, kind = line.makefile("rb"), "", 0
    while kind < 128:
        kind, length = frames.read(2)
        text += frames.read(length).decode()
    return text
