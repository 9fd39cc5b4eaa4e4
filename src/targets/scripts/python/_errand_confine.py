"""Starts this Python again under errand's helper, which confines it with Landlock.

Only Python knows where its own files are, so it tells the helper. The arguments are the helper's
command, "--", the directories that the script must not see, "--", and the arguments for the new
Python's `_errand_start.py`.
"""

import os
import sys


def main() -> None:
    run_dir, words = os.path.dirname(__file__), sys.argv[1:]
    first = words.index("--")
    second = words.index("--", first + 1)
    helper, hidden, arguments = words[:first], words[first + 1 : second], words[second + 1 :]
    places = [run_dir, *hidden, "--", sys.prefix, sys.base_prefix, "--", *sys.path]
    python = [sys.executable, run_dir + "/_errand_start.py", *arguments]
    # python3 on the PATH may be a version manager's shim, which will no longer be readable.
    os.environ["PATH"] = os.path.dirname(sys.executable) + ":" + os.environ.get("PATH", os.defpath)
    os.execv(helper[0], [*helper, "confine", *places, "--", *python])
