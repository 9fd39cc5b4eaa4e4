"""Fetches a URL, and prints the bytes and the milliseconds."""

import os
import sys
import time
import urllib.request

request = urllib.request.Request(sys.argv[1], headers={"Authorization": os.environ["TOKEN"]})
room, size, began = bytearray(1 << 20), 0, time.perf_counter()
with urllib.request.urlopen(request) as reply:
    while count := reply.readinto(room):
        size += count
print(size, (time.perf_counter() - began) * 1000)
