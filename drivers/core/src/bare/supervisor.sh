# shellcheck shell=sh disable=SC2154,SC2034,SC2094
# Supervises one command, on a channel whose stdin brings this script and then the host's orders.
#
# The command writes to FIFOs that `cat` copies to the channel, so that leftover processes hold the
# FIFOs open and not the channel. Records, in order: `start` and `exit` within the output, then
# `closed`, the side channel's bytes, and `done`. A failed start sends only `refused`.

refuse() {
    trap - EXIT
    clean_up
    mark refused "$@"
    exit 1
}

clean_up() {
    [ -z "$pid" ] || errand_undo "$scratch" "$pid"
    set -- ${made_dir:+"$dir"} ${made_run_dir:+"$run_dir"}
    [ $# -eq 0 ] || rm -rf "$@" || { chmod -R u+rwx "$@"; rm -rf "$@"; }
}

prepare() {
    made_dir='' made_run_dir='' pid='' known='' out='' err=''
    # A command may have removed it. Ask the host first: if that has died, nobody would clean up.
    if [ ! -d "$scratch" ]; then
        mark no-scratch
        read -r order || refuse abandoned
        mkdir -m 700 "$scratch"
    fi
    if [ -n "$run_dir" ]; then
        [ ! -e "$run_dir" ] || refuse taken
        mkdir -m 700 "$run_dir" || refuse space
        made_run_dir=1
    fi
    # The working directory may be the run directory.
    [ -d "$cwd" ] || refuse directory
    cd -P -- "$cwd" || refuse entry
    locate || refuse "$why"
    mkdir -m 700 "$dir" || refuse space
    made_dir=1
    mkfifo "$dir/out" "$dir/err" "$dir/link" || refuse space
    place_files || refuse space
    # The host starts the mailbox's relay in the run directory, and then says to go on.
    if [ -n "$mailbox" ]; then
        mark prepared
        read -r order || refuse abandoned
    fi
}

# Settles the race between the command's exit and an order to end it: only the first caller wins.
claim() {
    set -C
    true >"$dir/claim" || [ ! -e "$dir/claim" ]
    set -- $?
    set +C
    return "$1"
}

# Reads the pid file if needed. If the command removed it, the tree is still found by its tag.
recall_pid() {
    [ -n "$pid" ] || read -r pid group <"$dir/pid"
}

stop() {
    claim || return
    recall_pid
    # In the background, since the supervisor kills this listener as soon as the command dies.
    command eval 'end_tree 3<&- 4>&- &' || end_tree
}

cut_output() {
    for copier in $out $err; do
        kill -KILL "$copier"
    done
    out='' err=''
}

# Carries out the host's orders. EOF means that the host is gone. Until `release`, descriptor 4
# holds $dir/link open, so that its reader sees no EOF before the real writer has opened it.
listen() {
    trap '' HUP
    [ -z "$terminal" ] || exec 4>"$dir/link"
    while read -r order first second; do
        case $order in
        pid) pid=$first group=$second ;;
        signal) [ -e "$dir/claim" ] || kill "-$first" "-$group" || kill "-$first" "$pid" ;;
        release) exec 4>&- ;;
        end) stop ;;
        cut) cut_output ;;
        esac
    done
    stop
    cut_output
}

# Discards what leftovers write to the descriptor $1, so that they get no SIGPIPE.
drain() {
    (
        trap '' HUP
        cd / && exec cat <&"$1" >/dev/null 2>&1 3<&- 6<&- 7<&-
    ) &
}

run_on_pipes() {
    open_side
    [ -n "$separate" ] || exec 5>&4
    run
    exec 8<&- 9>&- </dev/null
}

run_on_terminal() {
    exec 6<"$dir/link"
    mark ready
    read -r manner status <&6 || manner=signal status=137
}

# Ends the tree if required, and sets `ended` if the host's `end` came before the exit.
settle() {
    # If the directory is gone, both claims succeed. Say yes: the host knows if it sent `end`.
    if [ -d "$dir" ]; then ended=no; else ended=yes; fi
    recall_pid
    if ! claim; then
        ended=yes
        wait_for_tree
    elif [ -n "$end_leftovers" ] || { [ "$manner" = signal ] && kill -0 "$pid"; }; then
        # Also when the command is still alive, having killed the subshell that waited for it.
        end_tree
    fi
}

finish_output() {
    mark exit >&4 5>&- &
    [ -z "$separate" ] || mark exit >&5 4>&- &
    exec 4>&- 5>&-
    wait "$out" || drain 6
    [ -z "$separate" ] || wait "$err" || drain 7
}

# Descriptor 3 carries the host's orders at first, and is then reused to read the side channel.
supervise() {
    if [ -z "$terminal" ]; then
        cat <"$dir/out" 3<&- 2>/dev/null &
        out=$!
        if [ -n "$separate" ]; then
            cat <"$dir/err" >&2 3<&- 2>/dev/null &
            err=$!
        fi
    fi
    {
        # This open blocks until the FIFO has a reader, which must exist before `start` is sent.
        [ -z "$piped" ] || exec 4>"$dir/link"
        listen <&3 >/dev/null &
        listener=$!
        exec 3<&- 4>&-
        [ -z "$side" ] || exec 3<"$dir/written"
        if [ -n "$terminal" ]; then
            run_on_terminal
            settle
        else
            exec 4>"$dir/out" 6<"$dir/out"
            [ -z "$separate" ] || exec 5>"$dir/err" 7<"$dir/err"
            run_on_pipes
            settle
            finish_output
        fi
        kill -KILL "$listener"
        wait "$listener"
        clean_up
    } 2>/dev/null
    [ -z "$separate" ] || mark closed >&2
    mark closed
    [ -z "$side" ] || head -c "$max_side" <&3
    mark 'done' "$manner" "$status" "$ended"
}

# A shell that cannot fork exits. This frees the copiers that wait for a FIFO to open.
could_not_fork() {
    [ -e "$dir/pid" ] || mark refused fork
    true 4<>"$dir/out" 5<>"$dir/err" 6<>"$dir/link"
}

main() {
    trap could_not_fork EXIT
    prepare
    exec 3<&0 </dev/null
    if [ -n "$piped" ]; then
        # A FIFO will not do as stdin: opening /dev/stdin would block once the writer has gone.
        # shellcheck disable=SC2002
        cat "$dir/link" 3<&- 2>/dev/null | supervise
    else
        (supervise)
    fi || exit
    trap - EXIT
    # Podman drops the last records if an order is still on its way when this shell ends.
    cd / && while read -r order <&3; do :; done
    exit
}
