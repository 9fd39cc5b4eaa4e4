"""One process, as the guest sees it: its descriptors, its run directory and its keeper."""

import os

import scratch
import wire
from lanes import Input, Mail, Outgoing, Output

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from nursery import Line, Nursery

# How long after the exit a descendant's output still counts.
LINGER = 0.05
SIGKILL = 9


class Process(wire.Stream):
    def __init__(self, link: wire.Wire, number: int, nursery: "Nursery", scratch_dir: str) -> None:
        super().__init__(link, number)
        self.nursery = nursery
        self.scratch_dir = scratch_dir
        self.keeper: "Line | None" = None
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
                "run_dir": self.run_dir,
            }
            self.keeper = self.nursery.assign(job, theirs)
            self.link.loop.watch(self.keeper.fd, self.hear)
        except (OSError, ValueError) as error:
            self.refuse(error)
        finally:
            for fd in set(theirs):
                os.close(fd)

    def make_run_dir(self, path: str, files: "Any", mailbox: bool) -> None:
        # A cleaner of temp files, or a command, may have removed it.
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
        if self.keeper:
            try:
                self.keeper.send(order)
            except OSError:
                # The keeper has gone, which `hear` is about to learn.
                return

    def hear(self) -> None:
        while self.keeper:
            try:
                message = self.keeper.poll()
            except BlockingIOError:
                return
            if message is None:
                self.dismiss_keeper(reusable=False)
                self.orphaned()
            elif message[0] == "started":
                self.pid = message[1]
                self.send(wire.STARTED, wire.MAIN, self.pid.to_bytes(4, "big"))
            elif message[0] == "refused":
                self.dismiss_keeper(reusable=True)
                self.refuse(OSError(*message[1:]))
            elif message[0] == "exited":
                self.dismiss_keeper(reusable=message[3])
                self.exit(message[1], message[2])

    def dismiss_keeper(self, reusable: bool) -> None:
        if self.keeper:
            self.link.loop.forget(self.keeper.fd)
            self.nursery.take_back(self.keeper, reusable)
            self.keeper = None

    def orphaned(self) -> None:
        """The keeper was killed, or could not be forked."""
        if not self.pid:
            why = "the process's keeper died: the target may be out of memory or of processes"
            self.refuse(wire.Failure("in_doubt", why))
            return
        from offspring import Offspring

        Offspring(self.pid, None).signal(SIGKILL)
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
            output.release(self.nursery.discard_output)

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
