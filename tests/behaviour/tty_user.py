"""Types into `errand exec --tty -- bash` as a person would. Arguments: the binary, and flags."""

import fcntl
import os
import pty
import signal
import struct
import sys
import termios

pid, terminal = pty.fork()
if pid == 0:
    os.execv(
        sys.argv[1], [*sys.argv[1:], "exec", "--tty", "--", "env", "PS1=$? >", "bash", "--norc"]
    )
screen = b""
# A hang then fails with the line that waited, and with all that was shown.
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.alarm(240)


def expect(text):
    global screen
    while text not in screen:
        piece = os.read(terminal, 4096)
        sys.stderr.buffer.write(piece)
        screen += piece
    screen = screen.split(text, 1)[1]


expect(b"0 >")
assert not termios.tcgetattr(terminal)[3] & termios.ICANON, "errand's terminal is not raw"
fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 41, 101, 0, 0))
os.write(terminal, b'until [ "$(stty size)" = "41 101" ]; do sleep .1; done; echo $((6*7))x\r')
expect(b"42x")
# Python's own handler misses a signal that comes just before a sleep begins.
sleeper = b"import signal as s, time; s.signal(2, s.SIG_DFL); print(7*7); time.sleep(600)"
os.write(terminal, b"python3 -uc '%s'\r" % sleeper)
expect(b"49")
os.write(terminal, b"\x03")
expect(b"130 >")
os.write(terminal, b"exit 7\r")
expect(b"exit")
assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
assert termios.tcgetattr(terminal)[3] & termios.ICANON, "errand left its terminal raw"
