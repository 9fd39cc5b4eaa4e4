"""errand's bridge to Modal. This part checks the interpreter and the SDK, and loads the rest."""

import sys

# `python -c` looks for modules in the working directory first, and an agent may write there.
sys.path[:] = [entry for entry in sys.path if entry]

OLDEST = (1, 7, 1)


def unfit() -> str:
    """Why this Python cannot run the bridge, if it cannot."""
    import re

    python = sys.executable
    other = "or set terminal.modal_python to another Python"
    if sys.hexversion < 0x030B0000:
        return python + " is too old for Modal's SDK: upgrade it to 3.11 or later, " + other
    remedy = ": run `" + python + " -m pip install 'modal>=1.7.1,<2'`, " + other
    try:
        import modal
    except ImportError as error:
        return python + " cannot import Modal's SDK (" + str(error) + ")" + remedy
    found = str(getattr(modal, "__version__", "of no known version"))
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", found)[:3])) < (2,):
        return python + " has Modal's SDK " + found + ", which errand cannot use" + remedy
    return ""


def main() -> None:
    import json
    import os
    import types

    problem = unfit()
    if problem:
        reply = {"error": {"kind": "invalid_config", "message": problem}}
        os.write(0, json.dumps(reply).encode() + b"\n")
        return
    for name, source in json.loads(os.environ.pop("ERRAND_BRIDGE")):
        module = sys.modules[name] = types.ModuleType(name)
        exec(compile(source, "<errand>/" + name + ".py", "exec"), vars(module))
    module.main()


if __name__ == "__main__":
    main()
