# shellcheck shell=sh disable=SC2154,SC2034,SC2094
# Starts the command. The host sets the variables that this file only reads (see script.rs),
# and defines `execute`, which sets the environment and execs its arguments and then the command's.

# Writes a record. The nonce lets the host tell it apart from the command's output.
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
        # `exec` would stop at a loop of links, and leave the dot out of a script's name.
        if [ -z "$place" ] || { [ -L "$place" ] && [ ! -e "$place" ]; }; then by_path=1; fi
        usable "${place:-.}/$program" && return
    done
    return 1
}

usable() {
    [ -e "$1" ] && why=denied && [ -f "$1" ] && [ -x "$1" ] && found=$1
}

# Unsets every exported variable. Mistaking a word inside a value for a name does no harm.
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
    # Write the pid before checking for a claim. `stop` claims before it reads the pid, so a kill
    # sent during the start is never missed.
    echo "$pid $group" >"$dir/pid"
    [ -d "$dir" ] && [ ! -e "$dir/claim" ] || exit 1
    # Tag the tree with an RSS limit. Linux does not enforce it, descendants inherit it, and /proc
    # shows it, even after setsid, env -i or the closing of descriptors.
    # shellcheck disable=SC3045
    ulimit -S -m "$tag"
    # When the sandbox's memory runs out, the kernel is to kill commands and not the sandbox.
    [ -z "$expendable" ] || echo 1000 >/proc/self/oom_score_adj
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

# Runs the command in the foreground, where SIGINT is not ignored, and sets `status` and `manner`. A
# status above 128 is a signal only if the shell prints a message like "Killed", which bash omits in
# a command substitution. The outer subshell absorbs signals the command sends to its parent.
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

# The main function on a terminal's channel. It sends the result to the supervisor by $dir/link.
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
