"""Runs script.py as the main module.

Arguments: the umask in octal or "-", and the mode ("project", "strict" or "confined"). If errand's
helper has started this Python, a third says whether it is "confined" or "free".
"""

import builtins
import gc
import os
import select  # noqa: F401  The mailbox needs it, and a project may have a file of that name.
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, ModuleType, TracebackType
    from typing import Any, Callable

RUN_DIR = os.path.dirname(__file__)
IMPORTABLE = ("hermes_tools", "_errand_mailbox", "_errand_show", "_errand_await")

# Flags of compile(), and of code. Python takes `await` at the top level from 3.8.
ONLY_AST, COROUTINE = 0x400, 0x80
MAY_AWAIT = 0x2000 if sys.hexversion >= 0x03080000 else 0

# Since 3.14 a pool's workers start by running the script again, with its calls.
FORK_WAS_THE_DEFAULT = sys.hexversion >= 0x030E0000 and sys.platform == "linux"


def default_to_fork(multiprocessing: "ModuleType") -> None:
    """The script may still choose another start method."""
    import functools

    choose = functools.partial(multiprocessing.set_start_method, force=True)
    choose("fork")
    vars(multiprocessing)["set_start_method"] = choose


# What is done to each of these modules once it is imported.
ADJUSTMENTS: "dict[str, Callable[[ModuleType], None]]" = {
    "IPython.display": lambda module: vars(module).update(
        display=vars(builtins).get("display", module.display)
    ),
    "matplotlib.figure": lambda module: __import__("_errand_show").adjust_figure(module),
    "matplotlib.pyplot": lambda module: __import__("_errand_show").adjust_pyplot(module),
}
if FORK_WAS_THE_DEFAULT:
    ADJUSTMENTS["multiprocessing"] = default_to_fork


class AdjustingLoader(SourceFileLoader):
    def exec_module(self, module: "ModuleType") -> None:
        super().exec_module(module)
        try:
            ADJUSTMENTS[self.name](module)
        except (AttributeError, ModuleNotFoundError):
            # It is a project's own module of that name, or the temp dir is gone.
            return


class Finder:
    """Finds errand's modules before any of the project's that have their names.

    It also adjusts modules that are too slow to import for every script.
    """

    @staticmethod
    def find_spec(name: str, path: "Any", target: object = None) -> "ModuleSpec | None":
        if name in IMPORTABLE:
            spec = PathFinder.find_spec(name, [RUN_DIR])
            if spec is None:
                why = f"The script's temp dir, {RUN_DIR}, was removed, so it can call no tool."
                raise ModuleNotFoundError(why, name=name)
            return spec
        if name in ADJUSTMENTS:
            spec = PathFinder.find_spec(name, path)
            if spec and isinstance(spec.loader, SourceFileLoader):
                spec.loader = AdjustingLoader(name, spec.loader.path)
                return spec
        return None


def add_builtin(name: str) -> None:
    """Makes a hermes_tools helper a builtin, which imports the module only when called."""

    def helper(*args: object, **kwargs: object) -> object:
        return getattr(__import__("hermes_tools"), name)(*args, **kwargs)

    setattr(builtins, name, helper)


def write_whole(stream: "Any") -> None:
    """Unbuffered, Python drops the rest of a long write if it is paused, as for a snapshot."""
    write_some = stream.write

    def write(data: bytes) -> "int | None":
        written: "int | None" = write_some(data)
        if written is not None and written < len(data):
            rest = memoryview(data).cast("B")
            while written < len(rest):
                written += write_some(rest[written:]) or 0
        return written

    stream.write = write


def prepare() -> "tuple[dict[str, object], bool]":
    """Returns the script's globals, and whether it is confined."""
    umask, mode, *verdict = sys.argv[1:]
    if umask != "-":
        os.umask(int(umask, 8))
    if mode == "project":
        sys.path.insert(0, os.getcwd())
    sys.meta_path.insert(0, Finder)
    for stream in (sys.stdout, sys.stderr):
        write_whole(stream.buffer)
    for name in ADJUSTMENTS.keys() & sys.modules.keys():
        ADJUSTMENTS[name](sys.modules[name])
    for name in ("json_parse", "shell_quote", "retry", "show_image"):
        add_builtin(name)
    # Speeds up exit: the collector skips the objects made during startup. 3.6 lacks this.
    if hasattr(gc, "freeze"):
        gc.freeze()
    main = sys.modules["__main__"] = type(sys)("__main__")
    return vars(main), verdict == ["confined"]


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


def report(error: BaseException, hook: "Callable[..., object] | None" = None) -> None:
    seen = set()
    link: "BaseException | None" = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        link.__traceback__ = without_ours(link.__traceback__)
        link = link.__cause__ or link.__context__
    (hook or sys.excepthook)(type(error), error, error.__traceback__)


def evaluate(code: "CodeType", scope: "dict[str, object]") -> object:
    value = eval(code, scope)
    return __import__("_errand_await").run(value) if code.co_flags & COROUTINE else value


def run_whole(source: str, path: str, scope: "dict[str, object]") -> None:
    evaluate(compile(source, path, "exec", MAY_AWAIT, True), scope)


def execute(
    path: str,
    argv: "list[str]",
    scope: "dict[str, object]",
    run: "Callable[[str, str, dict[str, object]], None]" = run_whole,
    on_error: "Callable[[BaseException], None]" = report,
) -> bool:
    """Returns False after an exception, which it reports without errand's frames."""
    sys.argv = [path, *argv]
    scope.update(__file__=path, __builtins__=builtins)
    try:
        with open(path, "rb", 0) as file:
            source = file.readall().decode()
        run(source, path, scope)
    except SystemExit:
        raise
    except BaseException as error:
        on_error(error)
        return False
    return True


def main() -> None:
    strict = sys.argv[2] == "confined"
    scope, confined = prepare()
    if strict:
        # The side channel is closed before the script could write to it.
        os.write(9, b"confined" if confined else b"free")
        os.closerange(8, 10)
    argv = []
    if os.path.exists(RUN_DIR + "/_errand_argv"):
        with open(RUN_DIR + "/_errand_argv", "rb", 0) as file:
            argv = file.readall().decode().split("\0")
    if not execute(RUN_DIR + "/script.py", argv, scope):
        sys.exit(1)
