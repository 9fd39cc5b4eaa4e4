"""Prints, as JSON, what a process and its helpers hold.

With a pid as its argument it measures that process. As a script of `execute_code` it measures the
errand or the guest that runs it, and counts the files in the scratch directory too.
"""

import json
import os
import sys


def status(pid: int) -> "dict[str, str]":
    """The first word of each field; nothing, if the process has gone."""
    try:
        with open(f"/proc/{pid}/status") as file:
            rows = [line.split() for line in file]
        fields = {row[0].rstrip(":"): row[1] for row in rows if len(row) > 1}
        if fields["State"] != "Z":
            fields["Descriptors"] = str(len(os.listdir(f"/proc/{pid}/fd")))
    except OSError:
        return {}
    return fields


def main() -> None:
    table = {int(name): status(int(name)) for name in os.listdir("/proc") if name.isdigit()}
    gauges = {}
    if sys.argv[1:]:
        root = int(sys.argv[1])
    else:
        root = os.getpid()
        while table[root]["Name"] not in ("errand", "errand-guest"):
            root = int(table[root]["PPid"])
        scratch = os.path.dirname(os.path.dirname(__file__))
        gauges["temp_files"] = sum(len(dirs + files) for _, dirs, files in os.walk(scratch))
    del table[os.getpid()]
    tree = [root]
    for parent in tree:
        tree += [pid for pid, fields in table.items() if fields.get("PPid") == str(parent)]
    helpers = [table[pid] for pid in tree[1:]]
    gauges.update(
        memory_kb=int(table[root]["RssAnon"]),
        descriptors=int(table[root]["Descriptors"]),
        threads=int(table[root]["Threads"]),
        helpers=len(helpers),
        helper_memory_kb=max([int(one.get("RssAnon", 0)) for one in helpers], default=0),
        helper_descriptors=max([int(one.get("Descriptors", 0)) for one in helpers], default=0),
        zombies=sum(one["State"] == "Z" for one in helpers),
    )
    print(json.dumps(gauges))


main()
