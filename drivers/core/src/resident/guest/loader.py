"""Reads the guest's modules from stdin, makes them importable, and starts the guest."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
else:
    ModuleSpec = type(sys.__spec__)


class Embedded:
    """Finds and loads modules that exist only in memory."""

    def __init__(self) -> None:
        self.sources: "dict[str, bytes]" = {}
        for line in iter(sys.stdin.buffer.readline, b"\n"):
            name, length = line.split()
            self.sources[name.decode()] = sys.stdin.buffer.read(int(length))

    def find_spec(self, name: str, path: object, target: object = None) -> "ModuleSpec | None":
        return ModuleSpec(name, self) if name in self.sources else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        name = module.__name__
        exec(compile(self.sources[name], f"<errand {name}>", "exec"), module.__dict__)


def start() -> None:
    sys.meta_path.insert(0, Embedded())
    # Fork first: no thread exists yet, and both processes can then import in parallel.
    from fork_server import ForkServer

    fork_server = ForkServer()

    from server import Server

    Server(fork_server, scratch_dir=sys.argv[1], lease=float(sys.argv[2])).serve()


start()
