"""Finds and signals the processes that descend from one job."""

import os


def process_table() -> "list[tuple[int, int, int, int]]":
    """The pid, parent, group and session of every process that is not dead."""
    if not os.path.exists("/proc/self/stat"):
        return table_from_ps()
    table = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb", 0) as file:
                fields = file.read(1024).rpartition(b")")[2].split()
            # A process whose first thread has exited shows as a zombie while the others run.
            if fields[0] != b"Z" or int(fields[17]) > 1:
                table.append((int(name), int(fields[1]), int(fields[2]), int(fields[3])))
        except (OSError, IndexError):
            continue
    return table


def table_from_ps() -> "list[tuple[int, int, int, int]]":
    import subprocess

    argv = ["ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "pgid=", "-o", "stat="]
    try:
        with subprocess.Popen(argv, stdout=subprocess.PIPE) as ps:
            rows = [line.split() for line in ps.communicate()[0].splitlines()]
    except OSError:
        return []
    live = [row for row in rows if not row[3].startswith(b"Z") and int(row[0]) != ps.pid]
    return [(int(row[0]), int(row[1]), int(row[2]), int(row[2])) for row in live]


class ProcessTree:
    """The session of `leader`, the children of `supervisor`, and all that descends from those."""

    def __init__(self, leader: int, supervisor: "int | None") -> None:
        self.leader = leader
        self.supervisor = supervisor
        # Without a subreaper an orphan loses its parent link, so track it by its session.
        self.sessions = {leader}

    def members(self) -> "dict[int, int]":
        """The group of each member, by pid."""
        table = process_table()
        children: "dict[int, list[tuple[int, int, int, int]]]" = {}
        for row in table:
            children.setdefault(row[1], []).append(row)
        queue = [row for row in table if row[1] == self.supervisor or row[3] in self.sessions]
        found: "dict[int, int]" = {}
        self.sessions = {self.leader}
        while queue:
            pid, _, group, session = queue.pop()
            if pid not in found:
                found[pid] = group
                self.sessions.add(session)
                queue += children.get(pid, [])
        return found

    def signal(self, *numbers: int) -> None:
        # Signalling by group also reaches a child that was forked after the table was read.
        # The leader's goes first, or its shell could see a child die and run its next command.
        for group in (self.leader, *set(self.members().values()) - {self.leader}):
            for number in numbers:
                try:
                    os.killpg(group, number)
                except OSError:
                    break
