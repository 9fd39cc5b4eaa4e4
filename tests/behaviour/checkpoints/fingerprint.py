"""Prints all that a checkpoint holds of the working directory, a line a path.

With the argument `git`, only what a patch holds.
"""

import hashlib
import os
import stat
import sys

as_git = sys.argv[1:] == ["git"]
for parent, dirs, files in sorted(os.walk(b".")):
    for path in sorted(os.path.join(parent, name) for name in dirs + files):
        mode = os.lstat(path).st_mode
        if stat.S_ISLNK(mode):
            print(path, "->", os.readlink(path))
        elif stat.S_ISREG(mode):
            with open(path, "rb") as file:
                digest = hashlib.md5(file.read()).hexdigest()
            print(path, oct(mode & (0o100 if as_git else 0o7777)), digest)
        elif not as_git:
            print(path, oct(mode))
