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

# Lists the queued directories and their subdirectories, until it has seen $1 entries. It starts a
# process only to read an ignore file.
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
                if [ -d "$path" ]; then kind=l; else kind=o; fi
                printf '%s%s\0' "$kind" "${path#"$here"}"
            elif [ -f "$path" ]; then
                printf 'f%s\0' "${path#"$here"}"
            elif [ -d "$path" ]; then
                printf 'd%s\0' "${path#"$here"}"
                case ${path#"$here"} in .*) ;; *) enqueue "$path/" ;; esac
            elif [ -e "$path" ]; then
                printf 'o%s\0' "${path#"$here"}"
            else
                continue
            fi
            left=$((left - 1))
        done
    done
    conclude Z
}

# The arguments: the mark, in two halves so that a file holding this script cannot contain it; the
# number of context lines; -F or -iF; and the literals, one per line.
prepare() {
    mark=$1$2 context=$3 flags=$4 literals=$5 index=0
    little=$(printf '\377\376') big=$(printf '\376\377')
    for tool in cat dd find grep tr wc; do
        command -v "$tool" >/dev/null || { echo "$tool is missing" >&2 && exit 127; }
    done
}

# The arguments are each `true` or `false`: see `Scan`.
choose() {
    is_named=$1 seeks_binary=$2 seeks_encoding=$3
}

# Prints a section of the kind $1, whose body is what the rest of the arguments print. If they fail,
# the file counts as unreadable.
section() {
    printf '%s%s%s' "$1" "$index" "$mark"
    shift
    "$@" 2>/dev/null || printf '%sU%s%s' "$mark" "$index" "$mark"
    printf %s "$mark"
}

# grep, for which finding nothing is no failure.
sieve() {
    grep "$@"
    [ $? -le 1 ]
}

is_utf16() {
    case $(dd bs=2 count=1 <"$1" 2>/dev/null | tr '\000' 0) in "$little" | "$big") return 0 ;; esac
    return 1
}

# Whether any of the files holds a NUL.
holds_nul() {
    [ "$({ cat "$@" | tr -dc '\000' | dd bs=1 count=1 | wc -c; } 2>/dev/null)" -gt 0 ]
}

# Prints the part of the large file $1 that may match.
excerpt() {
    if is_utf16 "$1"; then
        section W cat "$1"
    elif holds_nul "$1"; then
        section B :
    elif [ "$literals" ]; then
        section L sieve -n -C "$context" "$flags" -e "$literals" "$1"
    else
        section W cat "$1"
    fi
}

# Scans files. A newline in a name can at worst cause an extra file to be sent, which is harmless.
scan() {
    # Each grep reads a NUL in its own way.
    if "$is_named" && holds_nul "$1"; then
        section W cat "$1"
        return
    fi
    hits=
    if [ "$literals" ]; then
        # If grep fails, as it does for lack of memory, any of the files may match.
        hits=$nl$(sieve -l "$flags" -e "$literals$nl$little$nl$big" "$@" 2>/dev/null && echo .) || hits=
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

# Tells of the first of the files that is binary, and of the first that is not UTF-8.
survey() {
    any_binary=false strays=
    "$seeks_binary" && holds_nul "$@" && any_binary=true
    if "$seeks_encoding"; then
        # A byte that continues no character, or one that starts a character which does not go on.
        stray=$(printf '(^|[^\200-\377])[\200-\277]|[\300-\377]([^\200-\277]|$)')
        strays=$nl$(grep -lIE -e "$stray" "$@" 2>/dev/null; echo .)
    fi
    for file; do
        case $strays in *"$nl$file$nl"*) has_stray=true ;; *) has_stray=false ;; esac
        if { "$any_binary" || "$has_stray"; } && [ -r "$file" ] && ! is_utf16 "$file"; then
            if holds_nul "$file"; then
                "$any_binary" && section B :
                any_binary=false seeks_binary=false
            elif "$has_stray"; then
                section E :
                strays='' seeks_encoding=false
            fi
        fi
        index=$((index + 1))
    done
}

finish() {
    printf 'Z%s' "$mark"
}
