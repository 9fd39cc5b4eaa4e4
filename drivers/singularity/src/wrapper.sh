#!/bin/sh
# Runs a container on the host, and then removes the directory $1. It outlives errand. Its stdout is
# a locked file, so other processes can tell that the container or its cleanup is still running.

dir=$1
shift
trap : HUP INT TERM
("$@") >&2
# An overlay's work directory has no permissions at all.
rm -rf "$dir" 2>/dev/null || { chmod -R u+rwX "$dir" && rm -rf "$dir"; }
