"""Prints the milliseconds from the lookup of a name to the end of a reply, for each connection."""

import socket
import sys
import time

for _ in range(int(sys.argv[3])):
    time.sleep(0.005)
    began = time.perf_counter()
    with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as line:
        line.sendall(b"GET /0 HTTP/1.0\r\n\r\n")
        assert line.makefile("rb").read().startswith(b"HTTP/1.0 200")
    print(f"{(time.perf_counter() - began) * 1000:.3f}")
