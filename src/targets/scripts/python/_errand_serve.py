"""The persistent interpreter: asks the host for scripts, and runs them all in one scope.

After each script it writes a fence to both output streams: the host's marker, three digits of
exit code, and "c" if it is confined or else "f".
"""

import contextlib
import functools
import importlib
import os
import signal
import sys
import threading
import time
from typing import Any

import _errand_cell as cell
import hermes_tools
from _errand_imports import Imports
from _errand_run import RUN_DIR, execute, prepare

PR_SET_CHILD_SUBREAPER = 36
# Scripts stay on disk for the tracebacks of the functions that they defined.
SCRIPTS_KEPT = 200


def adopt_orphans() -> None:
    """Keeps what a script starts among our descendants, even if it leaves its session."""
    with contextlib.suppress(ImportError, AttributeError):
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def descendants() -> "list[int]":
    children: "dict[int, list[int]]" = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
            state, parent = file.read().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                children.setdefault(int(parent), []).append(int(name))
    found = children.pop(os.getpid(), [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def stop_work(older_threads: "list[threading.Thread]") -> bool:
    """Ends what an interrupted script left running. Returns False if something still runs."""
    start = time.monotonic()
    while has_children() or set(threading.enumerate()) - set(older_threads):
        waited = time.monotonic() - start
        if waited > 1.5:
            return False
        try:
            pids = descendants()
        except OSError:  # There is no /proc, or it is out of a confined script's reach.
            pids = []
        for pid in pids:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL if waited > 1 else signal.SIGTERM)
        time.sleep(0.02)
    return True


class Server:
    def __init__(self) -> None:
        self.project = sys.argv[2] == "project"
        self.scope, self.confined = prepare()
        cell.install()
        self.streams = [os.dup(1), os.dup(2)]
        self.cwd = os.getcwd()
        self.imports = Imports()
        self.running = False
        self.interrupted = False

    def on_interrupt(self, *_: object) -> None:
        self.interrupted = True
        if self.running:
            self.running = False
            raise KeyboardInterrupt

    def apply_shell_changes(self, order: "dict[str, Any]") -> None:
        """Applies what changed in the shell since the last script, and nothing else."""
        for name in order["unset"]:
            os.environ.pop(name, None)
        os.environ.update(order["set"])
        if hasattr(time, "tzset"):
            time.tzset()
        if order["umask"] is not None:
            os.umask(order["umask"])
        if order["module"] is not None:
            with open(hermes_tools.__file__, "wb") as file:
                file.write(order["module"].encode())
            for name in set(hermes_tools.__all__):
                delattr(hermes_tools, name)
            importlib.reload(hermes_tools)
        # A notebook's cell stays where the last one went.
        if self.project and not (order["rich"] and order["cwd"] == self.cwd):
            os.chdir(order["cwd"])
            sys.path[:] = [order["cwd"], *(path for path in sys.path if path != self.cwd)]
            self.cwd = order["cwd"]
        self.imports.find_new_packages()
        importlib.invalidate_caches()

    def run(self, order: "dict[str, Any]", number: int) -> int:
        path = f"{RUN_DIR}/script-{number}.py"
        try:
            self.apply_shell_changes(order)
            with open(path, "wb") as file:
                file.write(order["code"].encode())
            if number > SCRIPTS_KEPT:
                with contextlib.suppress(OSError):
                    os.unlink(f"{RUN_DIR}/script-{number - SCRIPTS_KEPT}.py")
        except OSError as error:
            print(f"Nothing ran: {error}", file=sys.stderr)
            return 1
        try:
            try:
                self.running = True
                if self.interrupted:
                    return 1
                cell.is_rich = order["rich"]
                run = functools.partial(cell.run, echo=order["echo"] or order["rich"])
                return (
                    0
                    if execute(path, order["argv"], self.scope, run, cell.report_to_the_caller)
                    else 1
                )
            finally:
                self.running = False
        except KeyboardInterrupt:
            return 1
        except SystemExit as stop:
            if cell.is_rich:
                cell.report_to_the_caller(stop)
            if stop.code is None or isinstance(stop.code, int):
                return (stop.code or 0) % 256
            print(stop.code, file=sys.stderr)
            return 1

    def serve(self) -> None:
        pid, number = os.getpid(), 0
        while True:
            number += 1
            self.interrupted = False
            signal.signal(signal.SIGINT, self.on_interrupt)
            order = hermes_tools._send({"next": True})
            threads = threading.enumerate()
            code = self.run(order, number)
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
            if os.getpid() != pid or (self.interrupted and not stop_work(threads)):
                os._exit(code)
            if not os.path.exists(hermes_tools.__file__):
                # With its temp dir gone, it cannot be sent another script.
                os._exit(code)
            changed = [] if self.interrupted else self.imports.take_changed()
            if changed:
                more = f" and {len(changed) - 5} more" if changed[5:] else ""
                hermes_tools._send({"changed": ", ".join(changed[:5])[:200] + more})
            fence = f"{order['marker']}{code:03}{'c' if self.confined else 'f'}"
            for handle in self.streams:
                os.write(handle, fence.encode())


def main() -> None:
    adopt_orphans()
    Server().serve()
