#!/bin/sh
# The first process of a sandbox's pod. It reaps orphans, as a waiting shell does, and ends the pod
# once that has been idle for $1 seconds. It looks every $2 seconds. With $3 = shared, any process
# keeps the pod; otherwise only an attached errand does.
lifetime=$1 period=$2 kind=$3
PATH=$PATH:/usr/bin:/bin
command -v sleep >/dev/null || { echo 'the image has no sleep command' >&2; exit 1; }
trap 'exit 0' TERM
# The cluster makes its empty directories writable by all.
chmod 1777 /tmp /var/tmp 2>/dev/null
chmod 755 /root /workspace 2>/dev/null

is_used() {
    for process in /proc/[0-9]*; do
        [ "$process" != "/proc/$$" ] || continue
        [ "$kind" != shared ] || return 0
        # What an exec started has its parent outside the pod.
        read -r stat 2>/dev/null <"$process/stat" || continue
        case ${stat##*) } in ?" 0 "*) return 0 ;; esac
    done
    return 1
}

# The errand that asked for the pod has a minute more to find it running.
idle=-60
: &
last=$!
while [ "$idle" -lt "$lifetime" ]; do
    # At the node's limit on processes a fork fails, which must not end this shell.
    command eval "sleep $period &" 2>/dev/null
    wait
    idle=$((idle + period))
    # Process ids that were skipped belong to visitors who came and went.
    if [ "$!" -ne $((last + 1)) ] && { [ "$kind" = shared ] || [ "$idle" -lt 0 ]; } || is_used; then
        idle=0
    fi
    last=$!
done
