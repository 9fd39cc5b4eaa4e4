"""Runs each line of stdin as a command under sandlock, and prints its time and its output."""

import json
import os
import sys
import time

from sandlock import Sandbox  # type: ignore[import-not-found]

SYSTEM = [path for path in ("/usr", "/bin", "/lib", "/lib64", "/etc") if os.path.exists(path)]
sandbox = Sandbox(fs_readable=SYSTEM, fs_writable=[os.getcwd()])
for command in sys.stdin:
    began = time.perf_counter()
    result = sandbox.run(["bash", "-c", command])
    took = (time.perf_counter() - began) * 1000
    print(json.dumps([took, result.stdout.decode()]), flush=True)
