"""Times E2B's stock SDK against the server that its variables name, and prints the samples as JSON.

Its arguments are the config, from which errand's own package gets a sandbox too, and the rounds.
"""

import json
import os
import sys
import time
from collections.abc import Callable

from e2b_code_interpreter import Sandbox
from measure import expect, in_turn, since, timed

import errand

COMMAND = "echo ready"


def start() -> float:
    began = time.perf_counter()
    with Sandbox.create() as new:
        said = new.commands.run(COMMAND).stdout
        took = since(began)
    expect(said == "ready\n", "ready", said)
    return took


def main() -> None:
    large = os.urandom(50_000_000)
    notebook = {"terminal.container_persistent": False, "code_execution.persistent": True}
    with Sandbox.create() as box, errand.Session(sys.argv[1], overrides=notebook) as own:

        def copy_with_the_sdk() -> object:
            box.files.write("/tmp/large", large)
            return box.files.read("/tmp/large", format="bytes") == large

        def copy() -> object:
            own.write_bytes("/tmp/large", large)
            return own.read_bytes("/tmp/large") == large

        checks: dict[str, Callable[[], object]] = {
            "command": lambda: box.commands.run(COMMAND).stdout == "ready\n",
            "own command": lambda: own.exec(["bash", "-l", "-c", COMMAND]).stdout == b"ready\n",
            "cell": lambda: box.run_code("print(6 * 7)").logs.stdout == ["42\n"],
            "own cell": lambda: (
                own.call("execute_code", {"code": "print(6 * 7)"})["output"] == "42\n"
            ),
            "copy": copy_with_the_sdk,
            "own copy": copy,
        }

        def sampler(name: str) -> Callable[[], float]:
            return lambda: timed(lambda: expect(checks[name](), "the right answer", name))

        quick = {name: sampler(name) for name in checks if "copy" not in name}
        found = in_turn(int(sys.argv[2]), {"start": start, **quick})
        found += in_turn(5, {name: sampler(name) for name in ("copy", "own copy")})
    print(json.dumps({series.name: series.samples for series in found}))


if __name__ == "__main__":
    main()
