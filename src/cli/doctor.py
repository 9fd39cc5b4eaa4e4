"""The script that `errand doctor` tries: it names its Python, and calls a tool if it has one."""

import sys

import hermes_tools

found = f"Python {sys.version.split()[0]} at {sys.executable}"
if hasattr(hermes_tools, "read_file"):
    result = hermes_tools.read_file(hermes_tools.__file__, limit=1)
    if "error" in result:
        sys.exit(f"a tool call failed: {result['error']}")
    found += " called a tool"
print(found)
