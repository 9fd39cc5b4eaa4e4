"""Runs _errand_run.py as bytecode. It is compiled at every start, so it stays small.

Descriptor 8 holds the bytecode that an earlier start wrote to descriptor 9, if there was one.
"""

import _imp
import marshal
import os
import sys

PATH = os.path.dirname(__file__) + "/%s.py"
MAKER = f"{sys.version} {sys.flags.optimize}\0".encode()

try:
    with open(8, "rb", 0) as file:
        _, fits, given = file.readall().partition(MAKER)
    bytecode = marshal.loads(given if fits else b"")
except (OSError, EOFError, ValueError):
    bytecode = __import__("_errand_run").compile_modules(MAKER)
os.closerange(8, 10)
for name, code in bytecode.items():
    _imp._fix_co_filename(code, PATH % name)  # type: ignore[attr-defined]
runner = {"__name__": "_errand_run", "__file__": PATH % "_errand_run"}
exec(bytecode["_errand_run"], runner)
runner["main"](bytecode)  # type: ignore[operator]
