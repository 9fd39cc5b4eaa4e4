#!/bin/sh
# Runs a container on the host, and then removes the directory $1. It outlives errand. Its stdout
# is a locked file, which shows to others that the container, or its removal, is not over.

leavings=$1
shift
trap : HUP INT TERM
("$@") >&2
# An overlay's work directory has no permissions at all.
rm -rf "$leavings" 2>/dev/null || { chmod -R u+rwX "$leavings" && rm -rf "$leavings"; }
