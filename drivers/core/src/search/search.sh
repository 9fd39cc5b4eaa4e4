# shellcheck shell=sh
# The target's part of a search; remote.rs describes the answers. The host appends the calls.

nl='
'

# Prints the ignore files of the directory $1.
ignores() {
    [ -e "$1.git" ] && printf 'g\0'
    kind=0
    for name in .rgignore .ignore .gitignore .git/info/exclude; do
        if [ -f "$1$name" ] && [ -r "$1$name" ]; then
            printf %s "$kind"
            tr -d '\000' <"$1$name"
            printf '\0'
        fi
        kind=$((kind + 1))
    done
}

queued=0
# shellcheck disable=SC2034 # eval reads it.
enqueue() {
    for dir; do
        eval "queue_$queued=\$dir"
        queued=$((queued + 1))
    done
}

# Prints the letter $1 and ends the answer.
conclude() {
    printf '%s\0' "$1"
    exit 0
}

# Says what the root $1 is, prints what lies above it, and queues it.
begin() {
    if [ ! -e "$1" ]; then
        seen=$1
        while [ -n "$seen" ] && [ ! -e "$seen" ]; do seen=${seen%/*}; done
        [ -d "$seen" ] && [ ! -e "$seen/." ] && conclude P
        conclude N
    fi
    [ -f "$1" ] || [ -d "$1" ] || conclude S
    [ -r "$1" ] || conclude P
    [ -f "$1" ] && conclude F
    cd -P "$1" || conclude P
    rest=${PWD%/}/ above=
    case $rest in //*) rest=${rest#/} ;; esac
    enqueue "$rest"
    while [ "${rest#*/}" ]; do
        above=$above${rest%%/*}/ rest=${rest#*/}
        printf 'A%s\0' "$above"
        ignores "$above"
    done
}

# Lists what is queued, and what that holds, until it has seen $1 entries. Only an ignore file
# costs a process.
walk() {
    left=$1 next=0 here=''
    while [ "$next" -lt "$queued" ] && [ "$left" -gt 0 ]; do
        eval "here=\$queue_$next"
        next=$((next + 1)) left=$((left - 1))
        printf 'D%s\0' "$here"
        # BusyBox's `test -x` does not know that root may enter any directory.
        if [ ! -r "$here" ] || [ ! -e "$here." ]; then
            printf 'U\0'
            continue
        fi
        ignores "$here"
        for path in "$here"* "$here".[!.]* "$here"..?*; do
            if [ -L "$path" ]; then
                continue
            elif [ -f "$path" ]; then
                printf 'f%s\0' "${path#"$here"}"
            elif [ -d "$path" ]; then
                printf 'd%s\0' "${path#"$here"}"
                case ${path#"$here"} in .*) ;; *) enqueue "$path/" ;; esac
            else
                continue
            fi
            left=$((left - 1))
        done
    done
    conclude Z
}

# Takes the mark in two halves, so that no file that holds this input holds the mark; the lines
# of context; -F or -iF; and the literals, one a line.
prepare() {
    mark=$1$2 context=$3 flags=$4 literals=$5 index=0
    little=$(printf '\377\376') big=$(printf '\376\377')
    for tool in cat dd find grep tr wc; do
        command -v "$tool" >/dev/null || { echo "$tool is missing" >&2 && exit 127; }
    done
}

# Prints a section of the kind $1, whose body is what the rest of the arguments print.
section() {
    printf '%s%s%s' "$1" "$index" "$mark"
    shift
    "$@"
    printf %s "$mark"
}

# Prints the part of the large file $1 that may match.
excerpt() {
    case $(dd bs=2 count=1 <"$1" 2>/dev/null) in
    "$little" | "$big") section W cat "$1" && return ;;
    esac
    if [ "$(tr -dc '\000' <"$1" | wc -c)" -gt 0 ]; then
        return
    elif [ "$literals" ]; then
        section L grep -n -C "$context" "$flags" -e "$literals" "$1"
    else
        section W cat "$1"
    fi
}

# Scans files. A name with a newline can only make another file seem to be listed, which is safe.
scan() {
    hits=
    if [ "$literals" ]; then
        hits=$nl$(grep -l "$flags" -e "$literals$nl$little$nl$big" "$@" 2>/dev/null; echo .)
    fi
    large=
    for file; do
        if [ ! -r "$file" ] || [ ! -f "$file" ]; then
            section U :
        else
            case ${hits:-$nl$file$nl} in *"$nl$file$nl"*)
                # Sending a small file costs less than the processes that would cut it down.
                [ "$large" ] || large=$nl$(find -H "$@" -prune -size +32 2>/dev/null; echo .)
                case $large in
                *"$nl$file$nl"*) excerpt "$file" ;;
                *) section W cat "$file" ;;
                esac
                ;;
            esac
        fi
        index=$((index + 1))
    done
}

finish() {
    printf 'Z%s' "$mark"
}
