"""The file that Python is started with. Every version can read it, and so say that it is too old.

Its first argument names the module that does the work.
"""

import sys

if sys.hexversion < 0x03060000:
    sys.exit(
        "Nothing ran: scripts need Python 3.6 or later, and %s is %s. Activate a newer "
        "environment, or set code_execution.python." % (sys.executable, sys.version.split()[0])
    )

__import__(sys.argv.pop(1)).main()
