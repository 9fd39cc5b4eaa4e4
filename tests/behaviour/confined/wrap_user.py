"""Uses `errand wrap` in an interactive shell, as a person would. The argument is a name."""

import fcntl
import os
import pty
import signal
import struct
import sys
import termios
from pathlib import Path

pid, terminal = pty.fork()
if pid == 0:
    os.execvpe("bash", ["bash", "--norc"], {**os.environ, "PS1": "[$?]", "TERM": "xterm-256color"})
screen = b""
# A hang then fails with the line that waited, and with all that was shown.
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.alarm(240)


def type_until(keys, *texts):
    global screen
    os.write(terminal, keys.encode())
    for text in map(str.encode, texts):
        while text not in screen:
            piece = os.read(terminal, 4096)
            sys.stderr.buffer.write(piece)
            screen += piece
        passed, screen = screen.split(text, 1)
    return passed


Path("agent.py").write_text(r"""
import os, signal, sys
signal.signal(signal.SIGINT, lambda *_: os.write(1, b"interrupted\n"))
signal.signal(signal.SIGCONT, lambda *_: os.write(1, b"continued\n"))
print("ready on", os.environ["TERM"])
for line in sys.stdin:
    exec(line)
""")
wrap = f'"$ERRAND" wrap --name {sys.argv[1]} -- python3 -u agent.py\r'
size = "import time; [time.sleep(.05) for _ in iter(lambda: os.get_terminal_size()[0], 101)]\r"
type_until("", "[0]")
type_until(wrap, "a copy of", "ready on xterm-256color")
type_until("\x03", "interrupted")
type_until("\x1a", "Stopped", "[148]")
fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 41, 101, 0, 0))
type_until("fg\r", "continued")
type_until(size + "print(6 * 7)\r", "42")
work = r"open('new', 'w').write('\x1b[2Jhidden\n'); open('.mcp.json', 'w').close(); exit(7)"
type_until(work + "\r", "added .mcp.json, new", "[a/l/k/d]")
assert b"\x1b[2J" not in type_until("l\r", "hidden")
type_until("", "[a/l/k/d]")
type_until("\x03", "The copy is kept", "[7]")
assert not Path("new").exists()

type_until(wrap, "ready on")
type_until("exit(0)\r", "[a/l/k/d]")
type_until("a\r", ".mcp.json", "[y/N]")
type_until("y\r", "Applied", "[0]")
assert Path("new").exists() and Path(".mcp.json").exists()

type_until(wrap, "ready on")
type_until("os.remove('new'); os.kill(os.getpid(), 15)\r", "deleted new", "[a/l/k/d]")
type_until("d\r", "[y/N]")
type_until("y\r", "[143]")
type_until('"$ERRAND" workspace list\r', "no workspace")
assert Path("new").exists()
