# shellcheck shell=sh disable=SC2154
# Finds and ends the tree of the process $pid, whose members carry $tag.

# Prints PID:PARENT:GROUP:SESSION for every process that is not a zombie.
processes() {
    if [ -r /proc/self/stat ]; then
        cat /proc/[0-9]*/stat | LC_ALL=C sed -n \
            's/^\([0-9]*\) (.*) [^ZX] \([0-9]*\) \([0-9]*\) \([0-9]*\) .*/\1:\2:\3:\4/p'
    else
        ps -A -o pid= -o ppid= -o pgid= -o stat= |
            sed -n 's/^ *\([0-9]*\)  *\([0-9]*\)  *\([0-9]*\)  *[^Z ].*/\1:\2:\3:\3/p'
    fi
}

# Sets `tagged` to the members' files in /proc, and `table` to the processes. At the limit on
# processes no fork succeeds, so builtins must do, however slowly. With `command eval`, a failed fork
# does not end the shell.
look() {
    tagged='' table=''
    # shellcheck disable=SC2016
    command eval 'tagged=$(grep -l "^Max resident set  *$tag_bytes " /proc/[0-9]*/limits)
        table=$(processes)'
    [ -z "$table" ] || return 0
    for file in /proc/[0-9]*; do
        read -r row <"$file/stat" || continue
        # shellcheck disable=SC2086 # The fields are to be split.
        set -- ${row##*) }
        case $1 in Z | X) continue ;; esac
        table="$table ${file#/proc/}:$2:$3:$4"
        while read -r _ row _ count _; do
            [ "$row $count" != "resident $tag_bytes" ] || tagged="$tagged $file/limits"
        done <"$file/limits"
    done
}

# Sets `targets` to the pids and groups that cover the tree, and fails if nothing is left. Whole
# groups are signalled, so that a shell cannot see its child die and run its next command.
survey() {
    known=${known:- $pid }
    look
    for file in $tagged; do
        file=${file#/proc/}
        known="$known${file%/*} "
    done
    ours='' before=''
    for row in $table; do
        case $row in
        "$$":*) row=${row%:*} ours=${row##*:} ;;
        esac
    done
    until [ "$before" = "$known" ]; do
        before=$known targets=' '
        for row in $table; do
            member=${row%%:*} row=${row#*:}
            case $known in
            *" $member "*) ;;
            *" ${row%%:*} "* | *" ${row##*:} "*) known="$known$member " ;;
            *) continue ;;
            esac
            row=${row#*:}
            case ${row%:*} in
            "$ours" | 0 | 1) target=$member ;;
            *) target=-${row%:*} ;;
            esac
            case $targets in
            *" $target "*) ;;
            *) targets="$targets$target " ;;
            esac
        done
    done
    [ "$targets" != ' ' ]
}

signal_targets() {
    for target in $targets; do
        kill "-$1" "$target"
    done
}

# Waits for the tree to die. Sends KILL after one second, and gives up after about five. A write
# that is overwriting a file gets ten seconds more.
wait_for_tree() {
    tenths=0
    while [ "$tenths" -lt 10 ] && [ -L "$scratch/overwriting-$pid" ] && kill -0 "$pid"; do
        tenths=$((tenths + 1))
        command eval 'sleep 1'
    done
    tenths=0
    while [ "$tenths" -lt 50 ] && survey; do
        [ "$tenths" -lt 10 ] || signal_targets KILL
        if command eval 'sleep 0.1'; then
            tenths=$((tenths + 1))
        else
            command eval 'sleep 1'
            tenths=$((tenths + 10))
        fi
    done
}

end_tree() {
    survey || return 0
    signal_targets TERM
    signal_targets CONT
    wait_for_tree
}
