"""A small internet, in network and mount namespaces of its own. It runs until its stdin ends.

Arguments: as for `servers.py`, and the tests' cache. Every name under `.test` leads to one address,
where all the servers are. Its DNS server notes each name that it is asked for.
"""

import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import grpc
import servers
from servers import TOKEN, note

ADDRESS, RESOLVER = "192.0.2.10", "127.0.0.53"
CACHE = sys.argv[3]


def sh(script):
    subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.DEVNULL)


def background(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content))


def furnish():
    write("hosts", f"127.0.0.1 localhost\n{ADDRESS} pinned.example\n127.0.0.1 local.example\n")
    write("resolv.conf", f"nameserver {RESOLVER}\nsearch .\n")
    sh(f"""
        ip link set lo up; ip address add {ADDRESS}/32 dev lo
        mount --bind hosts /etc/hosts; mount --bind resolv.conf /etc/resolv.conf
        cp /etc/ssl/certs/java/cacerts .
        keytool -importcert -keystore cacerts -storepass changeit -noprompt -file ca.pem 2>&1
        mount --bind cacerts /etc/ssl/certs/java/cacerts
        # A plain user must reach the tools in root's home.
        mkdir home-of-root; mount --rbind "$HOME" home-of-root
        mount -t tmpfs -o mode=755 none "$HOME"
        for dir in home-of-root/* home-of-root/.[!.]*; do
            [ ! -d "$dir" ] || mount --rbind -o X-mount.mkdir "$dir" "$HOME/${{dir##*/}}"
        done
        umount --lazy home-of-root
        ssh-keygen -q -t ed25519 -N '' -f key; chmod a+r key
    """)


def publish():
    """One package, `parcel`, for each package manager."""
    pom = "<groupId>test</groupId><artifactId>parcel</artifactId><version>1</version>"
    pom = f"<project><modelVersion>4.0.0</modelVersion>{pom}<packaging>pom</packaging></project>"
    write("www/maven/test/parcel/1/parcel-1.pom", pom)
    version = {"name": "parcel", "version": "1.0.0", "dist": {"tarball": "unused"}}
    versions = {"dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    write("www/npm/parcel", {"name": "parcel", **versions})
    write("www/go/example.test/parcel/@v/list", "v1.0.0\n")
    write("www/go/example.test/parcel/@v/v1.0.0.info", {"Version": "v1.0.0"})
    write("www/go/example.test/parcel/@v/v1.0.0.mod", "module example.test/parcel\n")
    write("www/cargo/config.json", {"dl": "unused", "auth-required": True})
    crate = {"name": "parcel", "vers": "1.0.0", "deps": [], "cksum": "0" * 64, "features": {}}
    write("www/cargo/pa/rc/parcel", crate)
    write("www/apt/Packages", "Package: parcel\nVersion: 1.0\nArchitecture: all\n")


def dns(listener):
    while True:
        query, client = listener.recvfrom(2048)
        labels, at = [], 12
        while query[at]:
            labels.append(query[at + 1 : at + 1 + query[at]].decode("latin-1"))
            at += 1 + query[at]
        note(f"dns {'.'.join(labels)}")
        exists = labels[-1:] == ["test"] and labels[0] != "missing"
        answers = exists and query[at + 1 : at + 3] == b"\0\1"
        head = struct.pack(">5H", 0x8180 if exists else 0x8183, 1, answers, 0, 0)
        record = b"\xc0\x0c\0\1\0\1\0\0\0\5\0\4" + socket.inet_aton(ADDRESS)
        listener.sendto(query[:2] + head + query[12 : at + 5] + record * answers, client)


def odd(line):
    """Does what the first line of its client asks for, in HTTP or not."""
    with line, suppress(OSError):
        said = line.recv(65536)
        asked, head = said.split(b"\r")[0], b"HTTP/1.1 200 OK\r\n"
        if b"/reset" in asked:
            line.sendall(head + b"\r\nthe start")
            time.sleep(0.2)
            line.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif b"/half" in asked:
            said += line.makefile("rb").read()
            time.sleep(1.5)
            line.sendall(head + b"\r\n" + said.partition(b"\r\n\r\n")[2][::-1])
        elif b"/listen" in asked:
            line.sendall(head + b"\r\n")
            line.shutdown(socket.SHUT_WR)
            note(f"odd {line.makefile('rb').read()}")
        elif b"/many" in asked:
            fields = b"".join(b"X-%d: a\r\n" % number for number in range(150))
            line.sendall(head + fields + b"Content-Length: 2\r\n\r\nok")
        elif b"/folded" in asked:
            line.sendall(head + b"X-A: a\r\n b\r\nContent-Length: 2\r\n\r\nok")
        elif b"/ancient" in asked:
            line.sendall(b"no head at all")
        elif b"/silent" not in asked:
            line.sendall(head + b"\r\n" + asked)


def accept(port, handle, context=None):
    def loop():
        while True:
            line = listener.accept()[0]
            with suppress(OSError):
                background(handle, context.wrap_socket(line, True) if context else line)

    listener = socket.create_server((ADDRESS, port))
    background(loop)


def remote_calls():
    def check(context):
        has_token = dict(context.invocation_metadata()).get("authorization") == f"Bearer {TOKEN}"
        if not has_token:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "no token")

    def say(message, context):
        check(context)
        context.set_trailing_metadata([("said", "once")])
        return message

    def talk(messages, context):
        check(context)
        yield from messages

    methods = {"Say": grpc.unary_unary_rpc_method_handler(say)}
    methods["Talk"] = grpc.stream_stream_rpc_method_handler(talk)
    server = grpc.server(
        ThreadPoolExecutor(), [grpc.method_handlers_generic_handler("Echo", methods)]
    )
    both = Path("server.pem").read_bytes()
    server.add_secure_port(f"{ADDRESS}:50051", grpc.ssl_server_credentials([(both, both)]))
    server.start()
    return server


def ssh(line):
    """OpenSSH from the Debian tree, which sees the directory at /mnt."""
    options = "-o AuthorizedKeysFile=/mnt/key.pub -o StrictModes=no -h /mnt/host-key -f /dev/null"
    root = f"bwrap --ro-bind {CACHE}/debian.dir / --dev /dev --tmpfs /run --dir /run/sshd"
    with line:
        command = f"{root} --bind . /mnt --cap-add ALL /usr/sbin/sshd -i {options}"
        subprocess.run(command.split(), stdin=line, stdout=line)


ONLY_HTTP_2 = """
const both = fs.readFileSync("server.pem");
http2.createSecureServer({key: both, cert: both, maxSessionMemory: 500}, (request, reply) => {
    if (request.url == "/never") return;
    if (request.url == "/large") return reply.end(Buffer.alloc(5 << 20));
    if (request.url == "/early") return reply.writeHead(413).end("too large");
    if (request.url == "/early-in-two") {
        return reply.writeHead(413).write("too ", () => setTimeout(() => reply.end("large"), 50));
    }
    const hasToken = request.headers.authorization == `Bearer ${process.argv[1]}`;
    reply.end(`${request.httpVersion} ${hasToken}`);
}).listen(8443, () => console.log());
process.stdin.on("end", process.exit).resume();
"""

furnish()
publish()
shutil.copy("key", "host-key")
os.chmod("host-key", 0o600)
resolver = socket.socket(type=socket.SOCK_DGRAM)
resolver.bind((RESOLVER, 53))
background(dns, resolver)
datagrams = socket.socket(type=socket.SOCK_DGRAM)
datagrams.bind((ADDRESS, 443))
background(lambda: note(f"udp {datagrams.recv(99)}"))
for name, port in ("plain", 80), ("tls", 443), ("closed", 81):
    servers.serve(name, (ADDRESS, port))
accept(22, ssh)
accept(9000, odd)
accept(9443, odd, servers.context)
calls = remote_calls()
pipe = subprocess.PIPE
node = subprocess.Popen(
    [f"{CACHE}/network-clients/bin/node", "-e", ONLY_HTTP_2, TOKEN], stdin=pipe, stdout=pipe
)
node.stdout.readline()
note("up")
print(flush=True)
sys.stdin.read()
os._exit(0)
