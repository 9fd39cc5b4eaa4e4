"""What a script needs to talk to its mailbox past the stubs. Each test appends its own call."""

import json
import os
import shutil
import socket
import threading
import time

import hermes_tools

RUN_DIR = os.path.dirname(__file__)
RPC = RUN_DIR + "/rpc"
BY_FILES = os.path.isdir(RPC)
MIB = 1 << 20


def send(request: bytes) -> bytes:
    reply: bytes = __import__("_errand_mailbox").Mailbox(RUN_DIR).call(request)
    return reply


def signed(**fields: object) -> bytes:
    return json.dumps({"id": "1", "token": hermes_tools._token, **fields}).encode()


def honest() -> None:
    print(hermes_tools.terminal("echo honest")["output"])


def connect() -> socket.socket:
    line = socket.socket(socket.AF_UNIX)
    line.connect(f"/proc/self/fd/{os.open(RUN_DIR, os.O_RDONLY)}/rpc.sock")
    return line


def ring(name: str) -> None:
    with open(RPC + "/bell", "w") as bell:
        bell.write(name + "\n")


def reply_to(name: str) -> bytes:
    """Rings for a request that is in place, and waits for a reply that is a plain file."""
    ring(name)
    path = f"{RPC}/{name}.res"
    while os.path.islink(path) or not os.path.exists(path):
        time.sleep(0.01)
    with open(path, "rb") as file:
        return file.read()


def garbage() -> None:
    zeros = "[" + "0," * (2 * MIB) + "0]"
    requests = {
        "empty": b"",
        "noise": bytes(range(256)) * 4096,
        "deep": b'{"args":' + b"[" * 100000,
        "cut": signed(tool="terminal", args={"command": "touch ran"})[:-3],
        "long name": signed(tool="x" * MIB),
        "many values": signed(tool="read_file", args=[0] * MIB),
        "text for a flag": b'{"next":"' + b"\x7f" * (4 * MIB) + b'"}',
        "values in a text": signed(tool="read_file", args=zeros),
        "values for a number": signed(tool="read_file", args={"path": "a", "limit": zeros}),
    }
    for name, request in requests.items():
        reply = send(request)
        assert len(reply) < 1000, f"{name}: a reply of {len(reply)} bytes"
        assert json.loads(reply)["result"]["error_kind"] == "invalid_argument", (name, reply)
    honest()


def crowd() -> None:
    """Requests that are each within the limits, and take a hundred times their size to hold."""
    nest: object = 0
    for _ in range(100):
        nest = {"": nest}
    request = signed(tool="read_file", args={"path": "a", "unknown": [nest] * 400})
    replies: "list[bytes]" = []
    senders = [threading.Thread(target=lambda: replies.append(send(request))) for _ in range(24)]
    for sender in senders:
        sender.start()
    for sender in senders:
        sender.join()
    assert [b"not_found" in reply for reply in replies] == [True] * 24, replies
    honest()


def oversized() -> None:
    assert send(b" " * (16 * MIB + 1)) == b""
    if BY_FILES:
        with open(RPC + "/1.req", "wb") as file:
            file.truncate(1 << 40)
        assert reply_to("1") == b""
    else:
        line = connect()
        line.sendall(b"\xff" * 4)
        assert line.recv(4) == bytes(4)
        for _ in range(256):
            line.sendall(bytes(MIB))
    honest()


def endless() -> None:
    """Floods until the file `stop` appears, and exits with the flood still on."""
    progress = threading.Semaphore(0)

    def patient(request: bytes) -> None:
        while True:
            send(request)
            if len(request) > MIB:
                progress.release()

    def deaf() -> None:
        line = None if BY_FILES else connect()
        while True:
            if line:
                line.sendall(bytes(4096))
            else:
                # A longer write to a FIFO could split another's ring, which would go unheard.
                ring("7\n" * 10 + "9" * 4000)

    for request in [signed(tool="read_file", args={"path": "a"})] * 4 + [b"x" * (8 * MIB)] * 16:
        threading.Thread(target=patient, args=[request], daemon=True).start()
    threading.Thread(target=deaf, daemon=True).start()
    for _ in range(6):
        progress.acquire()
    os.mkdir("flooding")
    while not os.path.exists("stop"):
        time.sleep(0.05)
    print("stopped", flush=True)
    os._exit(0)


def plant_in_mailbox(victims: "list[str]") -> None:
    with open("order", "wb") as file:
        file.write(signed(tool="terminal", args={"command": "touch ran"}))
    os.symlink(os.path.abspath("order"), RPC + "/1.req")
    os.symlink("/dev/zero", RPC + "/2.req")
    os.mkfifo(RPC + "/3.req")
    os.mkdir(RPC + "/4.req")
    assert [reply_to(name) for name in "1234"] == [b""] * 4
    shutil.move("order", RUN_DIR + "/5.req")
    ring("../5")
    for number, victim in enumerate(victims, 10):
        for suffix in ("tmp", "res", "wake"):
            os.symlink(victim + "/precious", f"{RPC}/{number}.{suffix}")
        with open(f"{RPC}/{number}.req", "wb") as file:
            file.write(b"{}")
        reply_to(str(number))


def plant(victims: "list[str]", swap: str) -> None:
    """Aims links at directories that hold the file `precious`, and swaps a directory for one."""
    if BY_FILES:
        plant_in_mailbox(victims)
    honest()
    for number, victim in enumerate(victims):
        os.symlink(victim, f"{RUN_DIR}/dir{number}")
        os.symlink(victim + "/precious", f"{RUN_DIR}/file{number}")
    swapped = RUN_DIR if swap == "run" else RPC if BY_FILES else RUN_DIR + "/rpc.sock"
    os.rename(swapped, swapped + "-aside")
    os.symlink(victims[0], swapped)
    if BY_FILES and swap != "run":
        with open(RPC + "-aside/6.req", "wb") as file:
            file.write(b"{}")
        with open(RPC + "-aside/bell", "w") as bell:
            bell.write("6\n")
        while not os.path.exists(RPC + "-aside/6.res"):
            time.sleep(0.01)


def burrow() -> None:
    """Leaves a tree that is deeper than a path, a stack or a table of descriptors."""
    os.chdir(RUN_DIR)
    for _ in range(25000):
        os.mkdir("d")
        os.chdir("d")
    os.chmod("..", 0)
    print(RUN_DIR)
