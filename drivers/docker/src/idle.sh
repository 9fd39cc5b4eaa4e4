#!/bin/sh
# Keeps a shared container running, until it has been idle for $1 seconds. Looks every $2 seconds.
PATH=$PATH:/usr/bin:/bin
command -v sleep >/dev/null || { echo 'the image has no sleep command' >&2; exit 1; }
trap 'exit 0' TERM
idle=0 last=0
while [ "$idle" -lt "$1" ]; do
    # At the pid limit a fork fails, and `command eval` keeps that from ending this shell.
    command eval "sleep $2 &" 2>/dev/null
    wait
    idle=$((idle + $2))
    # Work may go on for most of the next period, so after any that period does not count.
    # A gap in the process ids shows what came and went between two looks.
    [ "${!:-0}" -eq $((last + 1)) ] || idle=-$2
    last=${!:-0}
    for process in /proc/[0-9]*; do
        case ${process#/proc/} in 1 | "$$") ;; *) idle=-$2 ;; esac
    done
done
