# Usage: UID GID,GID... UNSET PROGRAM ARGUMENT...
# Runs a program as another user, less the variables that UNSET names. The host joins these lines.
import os
import signal
import sys

groups = [int(group) for group in sys.argv[2].split(",")]
os.setgroups(groups)
os.setgid(groups[0])
os.setuid(int(sys.argv[1]))
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
env = {name: value for name, value in os.environ.items() if name not in sys.argv[3].split(",")}
os.execvpe(sys.argv[4], sys.argv[4:], env)
