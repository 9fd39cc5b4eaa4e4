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

# Sets `targets` to what kill must be given to reach the tree, and fails if nothing is left.
# Whole groups are signalled, so that a shell does not see its child die and go on.
survey() {
    known=${known:- $pid }
    # shellcheck disable=SC2013
    for file in $(grep -l "^Max resident set  *${tag_bytes} " /proc/[0-9]*/limits); do
        file=${file#/proc/}
        known="$known${file%/*} "
    done
    table=$(processes) ours='' before=''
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

# Waits for the tree's death: with KILL after a second, and no longer than about five.
outlast_tree() {
    tenths=0
    while [ "$tenths" -lt 50 ] && survey; do
        [ "$tenths" -lt 10 ] || signal_targets KILL
        if sleep 0.1; then tenths=$((tenths + 1)); else sleep 1; tenths=$((tenths + 10)); fi
    done
}

end_tree() {
    survey || return 0
    signal_targets TERM
    signal_targets CONT
    outlast_tree
}
