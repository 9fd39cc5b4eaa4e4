"""Runs script.py as the main module. It is compiled at every start, so it stays small.

Arguments: the umask in octal or "-", the mode ("project", "strict" or "confined"), and the
directories that a confined script must not see.
"""

import builtins
import os
import sys

RUN_DIR = os.path.dirname(__file__)


def lend(name: str) -> None:
    """Offers a helper of hermes_tools without an import, and without loading it yet."""

    def helper(*args: object, **kwargs: object) -> object:
        return getattr(__import__("hermes_tools"), name)(*args, **kwargs)

    setattr(builtins, name, helper)


def prepare() -> "tuple[dict[str, object], bool]":
    """Returns the script's globals, and whether it is confined."""
    umask, mode, *hidden = sys.argv[1:]
    if umask != "-":
        os.umask(int(umask, 8))
    if mode == "project":
        sys.path.insert(0, os.getcwd())
    confined = mode == "confined" and __import__("_errand_confine").confine(RUN_DIR, hidden)
    for name in ("json_parse", "shell_quote", "retry"):
        lend(name)
    main = sys.modules["__main__"] = type(sys)("__main__")
    return vars(main), confined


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
        __import__("_errand_report").report(error)
        return False
    return True


if __name__ == "__main__":
    strict = sys.argv[2] == "confined"
    scope, confined = prepare()
    if strict:
        # The side channel is closed before the script could write to it.
        os.write(9, b"confined" if confined else b"free")
        os.closerange(8, 10)
    if not execute(RUN_DIR + "/script.py", scope):
        sys.exit(1)
