"""One process, as the guest sees it: its descriptors, its run directory and its supervisor."""

import os

import scratch
import wire
from lanes import Input, Mail, Outgoing, Output

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from fork_server import Channel, ForkServer

# Seconds for which descendants' output is still collected after the process exits.
LINGER = 0.05
SIGKILL = 9


class Process(wire.Stream):
    def __init__(
        self, link: wire.Wire, number: int, fork_server: "ForkServer", scratch_dir: str
    ) -> None:
        super().__init__(link, number)
        self.fork_server = fork_server
        self.scratch_dir = scratch_dir
        self.supervisor: "Channel | None" = None
        self.pid = 0
        self.exited = False
        self.run_dir = ""
        self.input: "Input | None" = None
        self.outputs: "dict[int, Output]" = {}
        self.mail: "Mail | None" = None
        self.terminal: "int | None" = None
        self.side: "int | None" = None

    def start(self, args: "Any", attached: "list[bytes]", base_env: "dict[bytes, bytes]") -> None:
        env = {} if args["clear_env"] else dict(base_env)
        env.update((os.fsencode(name), os.fsencode(value)) for name, value in args["env"])
        theirs: "list[int]" = []
        try:
            if args["run_dir"]:
                self.make_run_dir(args["run_dir"], zip(args["files"], attached), args["mailbox"])
            if args["pty"]:
                self.open_terminal(theirs, *args["pty"])
            else:
                self.open_pipes(theirs, args["stdin"], args["merged"])
            if args["side"]:
                self.open_side(theirs, attached[-1])
            job = {
                "argv": [os.fsencode(word) for word in args["argv"]],
                "env": env,
                "cwd": args["cwd"],
                "terminal": bool(args["pty"]),
                "timeout": args["timeout"],
                "end_leftovers": args["end_leftovers"],
                "expendable": args["expendable"],
                "run_dir": self.run_dir,
            }
            self.supervisor = self.fork_server.assign(job, theirs)
            self.link.loop.watch(self.supervisor.fd, self.read_reports)
        except (OSError, ValueError) as error:
            self.refuse(error)
        finally:
            for fd in set(theirs):
                os.close(fd)

    def make_run_dir(self, path: str, files: "Any", mailbox: bool) -> None:
        # A command, or the system's temp file cleanup, may have removed the scratch directory.
        if not os.path.isdir(self.scratch_dir):
            os.mkdir(self.scratch_dir, 0o700)
        os.mkdir(path, 0o700)
        self.run_dir = path
        for name, content in files:
            fd = os.open(path + "/" + name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            with open(fd, "wb") as file:
                file.write(content)
        if mailbox:
            from relay import Relay

            self.mail = Mail(self, Relay(path))

    def open_pipes(self, theirs: "list[int]", stdin: bool, merged: bool) -> None:
        if stdin:
            reader, writer = os.pipe()
            self.input = Input(self, writer, terminal=False)
            theirs.append(reader)
        else:
            theirs.append(os.open(os.devnull, os.O_RDONLY))
        for lane in (wire.MAIN,) if merged else (wire.MAIN, wire.ERRORS):
            reader, writer = os.pipe()
            self.outputs[lane] = Output(self, lane, reader, self.conclude)
            theirs.append(writer)
        if merged:
            theirs.append(theirs[-1])

    def open_terminal(self, theirs: "list[int]", rows: int, cols: int) -> None:
        self.terminal, far = os.openpty()
        theirs += [far] * 3
        self.resize(rows, cols)
        self.input = Input(self, os.dup(self.terminal), terminal=True)
        self.outputs[wire.MAIN] = Output(self, wire.MAIN, os.dup(self.terminal), self.conclude)

    def open_side(self, theirs: "list[int]", content: bytes) -> None:
        theirs.append(scratch.nameless_file(self.scratch_dir))
        written = 0
        while written < len(content):
            written += os.pwrite(theirs[-1], content[written:], written)
        self.side = scratch.nameless_file(self.scratch_dir)
        theirs.append(os.dup(self.side))

    def resize(self, rows: int, cols: int) -> None:
        import fcntl
        import struct
        import termios

        if self.terminal is not None:
            try:
                fcntl.ioctl(self.terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, cols, 0, 0))
            except OSError:
                # The terminal has been hung up.
                return

    def receive(self, kind: int, lane: int, payload: bytes) -> None:
        if kind == wire.CANCEL:
            self.order("kill")
        elif kind == wire.SIGNAL:
            self.order(payload[0])
        elif kind == wire.RESIZE:
            self.resize(*divmod(int.from_bytes(payload, "big"), 1 << 16))
        elif lane == wire.MAIL:
            if self.mail:
                self.mail.receive(kind, payload)
        elif kind in (wire.DATA, wire.END):
            if self.input:
                self.input.receive(kind, payload)
        elif lane in self.outputs:
            self.outputs[lane].receive(kind, payload)

    def order(self, order: "str | int") -> None:
        if self.supervisor:
            try:
                self.supervisor.send(order)
            except OSError:
                # The supervisor has died. `read_reports` will see the EOF and handle it.
                return

    def read_reports(self) -> None:
        while self.supervisor:
            try:
                message = self.supervisor.poll()
            except BlockingIOError:
                return
            if message is None:
                self.dismiss_supervisor(reusable=False)
                self.orphaned()
            elif message[0] == "started":
                self.pid = message[1]
                self.send(wire.STARTED, wire.MAIN, self.pid.to_bytes(4, "big"))
            elif message[0] == "refused":
                self.dismiss_supervisor(reusable=True)
                self.refuse(OSError(*message[1:]))
            elif message[0] == "unforked":
                self.dismiss_supervisor(reusable=False)
                self.refuse(wire.Failure("failed", "the target could not start a process"))
            elif message[0] == "exited":
                self.dismiss_supervisor(reusable=message[3])
                self.exit(message[1], message[2])

    def dismiss_supervisor(self, reusable: bool) -> None:
        if self.supervisor:
            self.link.loop.forget(self.supervisor.fd)
            self.fork_server.take_back(self.supervisor, reusable)
            self.supervisor = None

    def orphaned(self) -> None:
        """The supervisor was killed."""
        if not self.pid:
            why = "the process's supervisor was killed: the target may be out of memory"
            self.refuse(wire.Failure("in_doubt", why))
            return
        from process_tree import ProcessTree

        ProcessTree(self.pid, None).signal(SIGKILL)
        if self.run_dir:
            scratch.remove(self.run_dir)
        self.exit(SIGKILL, timed_out=False)

    def refuse(self, error: Exception) -> None:
        if self.run_dir:
            scratch.remove(self.run_dir)
        self.fail(error)
        for output in self.outputs.values():
            output.close()
        self.close()

    def exit(self, status: int, timed_out: bool) -> None:
        if self.side is not None:
            size = min(os.fstat(self.side).st_size, wire.MAX_SIDE)
            Outgoing(self, wire.SIDE, wire.MAX_SIDE).put(os.pread(self.side, size, 0))
        signalled = os.WIFSIGNALED(status)
        number = os.WTERMSIG(status) if signalled else os.WEXITSTATUS(status)
        self.close()
        self.send(wire.EXITED, wire.MAIN, bytes([signalled, number, timed_out]))
        self.exited = True
        if any(output.fd >= 0 for output in self.outputs.values()):
            self.link.loop.after(LINGER, self.release)
        self.conclude()

    def release(self) -> None:
        for output in self.outputs.values():
            output.release(self.fork_server.discard_output)

    def conclude(self) -> None:
        if self.exited and all(output.ended for output in self.outputs.values()):
            self.finish(None)

    def close(self) -> None:
        for lane in (self.input, self.mail):
            if lane:
                lane.close()
        for fd in (self.terminal, self.side):
            if fd is not None:
                os.close(fd)
        self.input = self.mail = self.terminal = self.side = None
