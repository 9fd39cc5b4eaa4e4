"""Runs script.py as the main module.

Arguments: the umask in octal or "-", the mode ("project", "strict" or "confined"), and the
directories that a confined script must not see.
"""

import builtins
import gc
import marshal
import os
import sys
from _frozen_importlib_external import SourceFileLoader, spec_from_file_location

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import CodeType, TracebackType

RUN_DIR = os.path.dirname(__file__)
IMPORTABLE = ("hermes_tools", "_errand_mailbox")


def compile_modules(maker: bytes) -> "dict[str, CodeType]":
    """Compiles what every script needs, and gives the host a copy for the next."""
    bytecode = {}
    for name in ("_errand_run", *IMPORTABLE):
        with open(f"{RUN_DIR}/{name}.py", "rb", 0) as file:
            bytecode[name] = compile(file.readall(), name, "exec", dont_inherit=True)
    try:  # noqa: SIM105
        os.write(9, maker + marshal.dumps(bytecode))
    except OSError:
        # A wrapper of Python has closed the descriptor, or the disk is full.
        pass
    return bytecode


def serve_imports(bytecode: "dict[str, CodeType]") -> None:
    """Finds errand's modules before any of the project's that have their names."""

    class Loader(SourceFileLoader):
        @classmethod
        def find_spec(cls, name: str, path: object, target: object = None) -> "ModuleSpec | None":
            if name not in IMPORTABLE:
                return None
            file = f"{RUN_DIR}/{name}.py"
            return spec_from_file_location(name, file, loader=cls(name, file))

        def get_code(self, name: str) -> "CodeType | None":
            return bytecode.get(name) or super().get_code(name)

    sys.meta_path.insert(0, Loader)


def lend(name: str) -> None:
    """Offers a helper of hermes_tools without an import, and without loading it yet."""

    def helper(*args: object, **kwargs: object) -> object:
        return getattr(__import__("hermes_tools"), name)(*args, **kwargs)

    setattr(builtins, name, helper)


def prepare(bytecode: "dict[str, CodeType]") -> "tuple[dict[str, object], bool]":
    """Returns the script's globals, and whether it is confined."""
    umask, mode, *hidden = sys.argv[1:]
    if umask != "-":
        os.umask(int(umask, 8))
    if mode == "project":
        sys.path.insert(0, os.getcwd())
    confined = mode == "confined" and __import__("_errand_confine").confine(RUN_DIR, hidden)
    serve_imports(bytecode)
    for name in ("json_parse", "shell_quote", "retry"):
        lend(name)
    # Python's exit then neither searches nor frees what its start made. 3.6 lacks this.
    if hasattr(gc, "freeze"):
        gc.freeze()
    main = sys.modules["__main__"] = type(sys)("__main__")
    return vars(main), confined


def without_ours(entry: "TracebackType | None") -> "TracebackType | None":
    ours, kept = (RUN_DIR + "/_errand_", RUN_DIR + "/hermes_tools.py"), []
    while entry:
        if not entry.tb_frame.f_code.co_filename.startswith(ours):
            kept.append(entry)
        entry = entry.tb_next
    try:
        for entry, following in zip(kept, [*kept[1:], None]):
            entry.tb_next = following
    except AttributeError:  # Before Python 3.7, only the leading frames can go.
        pass
    return kept[0] if kept else None


def report(error: BaseException) -> None:
    seen = set()
    link: "BaseException | None" = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        link.__traceback__ = without_ours(link.__traceback__)
        link = link.__cause__ or link.__context__
    sys.excepthook(type(error), error, error.__traceback__)


def execute(path: str, scope: "dict[str, object]") -> bool:
    """Returns False after an exception, which it reports without errand's frames."""
    sys.argv = [path]
    scope.update(__file__=path, __builtins__=builtins)
    try:
        with open(path, "rb", 0) as file:
            source = file.readall().decode()
        exec(compile(source, path, "exec", dont_inherit=True), scope)
    except SystemExit:
        raise
    except BaseException as error:
        report(error)
        return False
    return True


def main(bytecode: "dict[str, CodeType]") -> None:
    strict = sys.argv[2] == "confined"
    scope, confined = prepare(bytecode)
    if strict:
        # The side channel is closed before the script could write to it.
        os.write(9, b"confined" if confined else b"free")
        os.closerange(8, 10)
    if not execute(RUN_DIR + "/script.py", scope):
        sys.exit(1)


if __name__ == "__main__":
    main({})
