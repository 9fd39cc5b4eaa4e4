"""Takes a snapshot with nono at each line of stdin, and prints its time and its changes."""

import json
import sys
import time

from nono_py import SnapshotManager  # type: ignore[import-not-found]

manager = SnapshotManager(sys.argv[1], [sys.argv[2]])
manager.create_baseline()
for _ in sys.stdin:
    began = time.perf_counter()
    _, changes = manager.create_incremental()
    print(json.dumps([(time.perf_counter() - began) * 1000, len(changes)]), flush=True)
