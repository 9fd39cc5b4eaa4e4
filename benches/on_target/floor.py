"""Prints the milliseconds of a bare start of this Python, after the pause that every call gets."""

import os
import sys
import time

time.sleep(0.1)
began = time.perf_counter()
pid = os.posix_spawn(sys.executable, [sys.executable, "-c", "pass"], os.environ)
_, status = os.waitpid(pid, 0)
print((time.perf_counter() - began) * 1000)
sys.exit(status != 0)
