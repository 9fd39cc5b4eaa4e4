"""Reads a file TURN times, and prints the milliseconds of each call that gave all of it."""

import time

from hermes_tools import read_file

TURN, PROJECT = 0, ""
for _ in range(TURN):
    began = time.perf_counter()
    page = read_file(PROJECT + "/0.txt")["content"]
    took = time.perf_counter() - began
    if "200|file 00 line 199" in page:
        print(took * 1000)
