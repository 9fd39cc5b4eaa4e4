# shellcheck shell=sh disable=SC2154,SC2034,SC2094
# Starts the command. The host sets the variables that this file only reads (see script.rs),
# and defines `execute`, which sets the environment and execs its arguments and then the command's.

# Writes a record that the host tells from output by its nonce.
mark() {
    printf '\036%s%s\n' "$nonce" "$*"
}

# Sets `found` to the program's path, or else `why` to the reason that it cannot run.
locate() {
    why=missing
    case $program in
    */*) usable "$program"; return ;;
    esac
    rest=$search:
    while [ -n "$rest" ]; do
        place=${rest%%:*} rest=${rest#*:}
        usable "${place:-.}/$program" && return
    done
    return 1
}

usable() {
    [ -e "$1" ] && why=denied && [ -f "$1" ] && [ -x "$1" ] && found=$1
}

# Unsets every exported variable. A word of some value may be taken for a name, which is harmless.
forget() {
    set -f
    for word in $(export -p); do
        case ${word%%=*} in
        '' | [0-9]* | *[!A-Za-z0-9_]*) ;;
        *) command unset "${word%%=*}" ;;
        esac
    done
}

open_side() {
    if [ -n "$side" ]; then
        exec 8<"$dir/given" 9>>"$dir/written"
        rm -f "$dir/given" "$dir/written"
    else
        exec 8<&- 9>&-
    fi
}

# Turns this subshell into the command, with descriptors 4 and 5 as its output and errors.
become() {
    read -r pid rest </proc/self/stat || pid=$(exec sh -c 'echo $PPID')
    group=$pid
    [ -z "$terminal" ] || group=$$
    # The listener claims and then reads this; so either it finds the pid, or this finds its claim.
    echo "$pid $group" >"$dir/pid"
    [ -d "$dir" ] && [ ! -e "$dir/claim" ] || exit 1
    # Linux ignores this limit, every descendant inherits it, and /proc shows it: a tag that
    # outlasts setsid, env -i and the closing of descriptors.
    # shellcheck disable=SC3045
    ulimit -S -m "$tag"
    set --
    [ -z "$unwanted" ] || eval "set -- \"\$(command -v env)\" $unwanted"
    [ -z "$terminal" ] && helper=$(command -v setsid) && set -- "$@" "$helper"
    case $program in
    -*) by_path=1 ;;
    esac
    [ -n "$by_path" ] && locate && program=$found
    [ -z "$separate" ] || mark start >&5
    mark start "$pid" "$group" >&4
    exec >&4 2>&5 3<&- 4>&- 5>&- 6<&- 7<&-
    execute "$@" "$program"
}

# Runs the command in the foreground, where SIGINT is not ignored, and sets `status` and `manner`.
# Only the shell's complaint tells a signal from a code above 128, and bash makes none inside a
# command substitution. The outer subshell takes what the command sends to its parent.
run() {
    (
        trap : HUP INT QUIT TERM
        (exec 2>/dev/null && become)
        status=$?
        exit "$status"
    )
    status=$? manner=code
    if [ -s "$dir/said" ] || [ -s /dev/fd/2 ]; then manner=signal; fi
} >/dev/null 2>"$dir/said"

# The life of the shell on a terminal's channel. The supervisor reads the result from the link.
on_terminal() {
    trap : HUP INT QUIT TERM
    exec 4>&1 5>&2 2>/dev/null 7<>"$dir/link"
    rm -f "$dir/launch"
    open_side
    cd -P -- "$cwd" || exit
    run
    echo "$manner $status" >&7
    exec 7>&-
    mark closed
}
