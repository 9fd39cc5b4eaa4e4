"""The world outside a sandbox, on 127.0.0.2. It prints its ports, and runs until its stdin ends.

Arguments: its directory, which has `server.pem`, and the token. It notes in `seen` what reaches it.
`world.py` serves the same handler under names.
"""

import base64
import gzip
import hashlib
import io
import json
import os
import socket
import ssl
import subprocess
import sys
import threading
import time
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from urllib.parse import parse_qs, quote, urlsplit

ADDRESS = "127.0.0.2"
os.chdir(sys.argv[1])
TOKEN = sys.argv[2]
WHEEL = "parcel-1.0-py3-none-any.whl"


def note(text):
    with open("seen", "a") as file:
        file.write(text + "\n")


def has_the_token(given, query):
    scheme, _, rest = given.partition(" ")
    if scheme == "Basic":
        rest = base64.b64decode(rest).decode().partition(":")[2]
    return TOKEN in (rest, query.get("api_key"))


def wheel():
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr("parcel.py", "WORD = 'delivered'")
        about = "parcel-1.0.dist-info/"
        files.writestr(about + "METADATA", "Metadata-Version: 2.1\nName: parcel\nVersion: 1.0\n")
        files.writestr(about + "WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        files.writestr(about + "RECORD", "")
    return archive.getvalue()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def reply(self, body=b"", status=200, reason=None, **headers):
        self.send_response(status, reason)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        pieces = []
        while size := int(self.rfile.readline(), 16):
            pieces.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(pieces)

    def do_GET(self):
        note(f"{self.server.name} {self.path} {dict(self.headers)}")
        url, given = urlsplit(self.path), self.headers["Authorization"] or ""
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        body = self.body()
        is_private = url.path.startswith(("/repo/", "/private"))
        if (is_private or self.headers["Host"] == "secret.test") and not has_the_token(
            given, query
        ):
            self.reply(status=401, WWW_Authenticate='Basic realm="test"')
        elif os.path.isfile(file := f"www{url.path}"):
            with open(file, "rb") as content:
                self.reply(content.read())
        elif url.path.startswith(("/apt/", "/go/")):
            self.reply(status=404)
        elif url.path == "/simple/parcel/":
            self.reply(f'<a href="/{WHEEL}">{WHEEL}</a>'.encode(), Content_Type="text/html")
        elif url.path.endswith(WHEEL):
            self.reply(wheel())
        elif url.path.startswith("/repo/"):
            self.git(url, body)
        elif url.path == "/redirect":
            self.reply(status=302, Location=query["to"])
        elif url.path == "/echo":
            self.echo(given)
        elif url.path == "/packed":
            self.reply(gzip.compress(given.encode()), Content_Encoding="gzip")
        elif url.path == "/abrupt":
            length = "Content-Length: 9\r\n" * ("cut" in query)
            self.wfile.write(f"HTTP/1.1 200 OK\r\n{length}\r\nhello".encode())
            self.close_connection = True
        elif url.path == "/socket":
            self.websocket(given)
        elif url.path == "/endless":
            self.reply(Content_Length=1 << 50)
            while True:
                self.wfile.write(bytes(1 << 20))
        else:
            self.reply(body or b"hello", Content_Type="text/plain")

    do_POST = do_HEAD = do_GET

    def git(self, url, body):
        env = {"GIT_PROJECT_ROOT": ".", "GIT_HTTP_EXPORT_ALL": "1", "PATH": os.environ["PATH"]}
        env |= {"PATH_INFO": url.path, "QUERY_STRING": url.query, "REQUEST_METHOD": self.command}
        env |= {"CONTENT_TYPE": self.headers["Content-Type"] or "", "REMOTE_USER": "me"}
        done = subprocess.run(["git", "http-backend"], env=env, input=body, capture_output=True)
        head, _, content = done.stdout.partition(b"\r\n\r\n")
        self.reply(content, **dict(line.split(": ", 1) for line in head.decode().splitlines()))

    def echo(self, given):
        """In the status line, in a header, and slowly in the body, in several spellings."""
        shifted = [base64.b64encode(b"ab"[:count] + TOKEN.encode()).decode() for count in range(3)]
        in_json = json.dumps(TOKEN).replace("/", "\\/") + json.dumps(TOKEN).replace("+", "\\u002B")
        body = "\n".join([given, in_json, quote(TOKEN), *shifted]).encode()
        self.reply(reason=given, X_Given=given, Content_Length=len(body))
        for at in range(0, len(body), 9):
            self.wfile.write(body[at : at + 9])
            time.sleep(0.002)

    def websocket(self, given):
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        self.reply(
            status=101, Upgrade="websocket", Connection="Upgrade", Sec_WebSocket_Accept=accept
        )
        size, mask = self.rfile.read(2)[1] & 127, self.rfile.read(4)
        asked = bytes(byte ^ mask[at % 4] for at, byte in enumerate(self.rfile.read(size)))
        # It ends as the token starts, and must arrive though nothing follows.
        text = b" ".join([asked, given.encode(), TOKEN[:1].encode()])
        # It comes in two frames, with the cut inside the token.
        for kind, part in (1, text[:-9]), (128, text[-9:]):
            self.wfile.write(bytes([kind, len(part)]) + part)
        self.rfile.read()

    def do_CONNECT(self):
        """As the host's own proxy, with the TLS server behind it."""
        note(f"{self.server.name} CONNECT {self.path} {dict(self.headers)}")
        far = socket.create_connection((ADDRESS, ports["tls"]))
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")

        def pump(source, sink):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

        threading.Thread(target=pump, args=(far, self.connection), daemon=True).start()
        pump(self.connection, far)


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def server_bind(self):
        """Python's own would look the address up."""
        TCPServer.server_bind(self)
        self.server_port = self.server_address[1]

    def handle_error(self, *_):
        pass


for command in ("init -q repo", "-C repo add -A", "-C repo commit -qm First"):
    identity = "git -c user.name=Test -c user.email=test@example.com"
    subprocess.run(f"{identity} {command}".split(), check=True)
    with open("repo/file", "w") as file:
        file.write("cloned")

context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("server.pem")
ports = {}


def serve(name, address):
    server = Server(address, Handler)
    server.name, ports[name] = name, server.server_port
    if name.endswith("tls"):
        server.socket = context.wrap_socket(server.socket, True, do_handshake_on_connect=False)
    threading.Thread(target=server.serve_forever, daemon=True).start()


if __name__ == "__main__":
    for name in ("plain", "tls", "other", "other_tls", "closed", "proxy"):
        serve(name, (ADDRESS, 0))
    frozen = socket.create_server((ADDRESS, 0), backlog=1024)
    udp = socket.socket(type=socket.SOCK_DGRAM)
    udp.bind((ADDRESS, 0))
    ports |= {"udp": udp.getsockname()[1], "frozen": frozen.getsockname()[1]}
    threading.Thread(target=lambda: note(f"udp {udp.recv(99)}"), daemon=True).start()
    note("up")
    print(json.dumps(ports), flush=True)
    sys.stdin.read()
