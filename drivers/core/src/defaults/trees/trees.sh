# shellcheck shell=sh
# The target's part of a tree's copy: `sh -c THIS sh HELPER pack|unpack DIRECTORY [STAGE SCRATCH]`.
# HELPER is the quoted words that start errand's helper, or is empty.
#
# A failure is a line on stderr that ends in the C library's words for it.

helper=$1 operation=$2 root=$3 stage_name=${4-} note=${5-}/draft-$$
unset TAR_OPTIONS CDPATH
# Keeps macOS from adding a file of attributes for each file.
export COPYFILE_DISABLE=1

fail() {
    printf ': %s\n' "$1" >&2
    exit 1
}

is_taken() {
    [ -e "$1" ] || [ -L "$1" ]
}

is_dir() {
    [ -d "$1" ] && [ ! -L "$1" ]
}

# Runs tar with these arguments, or what stands in for it.
archiver() {
    if command -v tar >/dev/null; then
        tar "$@"
    elif [ -n "$helper" ]; then
        eval "$helper tar $operation"
    else
        fail 'no tar'
    fi
}

pack() {
    ls -dL "$root" >/dev/null || exit
    [ -d "$root" ] || fail 'Not a directory'
    cd -P "$root" 2>/dev/null || fail 'Permission denied'
    archiver -cf - .
}

# Prints the first place under $2 that is a directory on only one side, and fails.
check() (
    chmod u+rwx "$1" || exit
    for new in "$1"/* "$1"/.[!.]* "$1"/..?*; do
        old=$2/${new##*/}
        if ! is_taken "$new" || ! is_taken "$old"; then
            continue
        elif is_dir "$new" && is_dir "$old"; then
            check "$new" "$old" || exit
        elif is_dir "$new" || is_dir "$old"; then
            printf %s "$old"
            fail 'File exists'
        fi
    done
)

# Moves the directory $1 into the directory $2, which needs write permission on $1 itself.
move_dir() {
    if [ -w "$1" ]; then
        mv -f "$1" "$2/"
    else
        chmod u+w "$1" && mv -f "$1" "$2/" && chmod u-w "$2/${1##*/}"
    fi
}

# Moves the directory $1 into $2, or merges it with the one of its name there. Another copy may make
# that one at any moment. `mv A B` would then put A inside it, so mv is given only the parent.
place() {
    if ! is_dir "$2/${1##*/}"; then
        complaint=$(move_dir "$1" "$2" 2>&1) && return
        is_dir "$2/${1##*/}" || { printf '%s\n' "$complaint" >&2 && return 1; }
        check "$1" "$2/${1##*/}" || return
    fi
    merge "$1" "$2/${1##*/}"
}

# Moves what $1 holds into $2.
merge() (
    from=$1 to=$2
    set --
    for new in "$from"/* "$from"/.[!.]* "$from"/..?*; do
        old=$to/${new##*/}
        if is_dir "$new"; then
            place "$new" "$to" || exit
        elif is_taken "$new"; then
            # Some mv would move it into the directory that the old link leads to.
            if [ -d "$old" ]; then rm -f "$old" || exit; fi
            set -- "$@" "$new"
        fi
        if [ $# -ge 200 ]; then
            mv -f "$@" "$to/" || exit
            set --
        fi
    done
    [ $# = 0 ] || mv -f "$@" "$to/"
)

clean_up() {
    trap '' EXIT HUP INT TERM PIPE
    cd / && { rm -rf "$stage" || { chmod -R u+rwx "$stage" && rm -rf "$stage"; }; } && rm -f "$note"
} 2>/dev/null

unpack() {
    while [ "${root%/}" != "$root" ]; do root=${root%/}; done
    near=$root
    while [ "$near" ] && ! is_taken "$near"; do near=${near%/*}; done
    [ -d "$near/" ] || fail 'Not a directory'
    stage=$near/$stage_name
    # On a slow disk, this shell is killed before it has cleaned up. See drafts.sh.
    ln -s "$stage" "$note" 2>/dev/null
    trap clean_up EXIT
    trap 'clean_up; exit 1' HUP INT TERM PIPE
    # BusyBox applies the umask whatever it is told.
    mkdir -m 700 "$stage" && cd -P "$stage" && (umask 0 && archiver -xpof -) || exit
    # An archive that is cut between two entries looks whole to tar.
    [ -f whole ] || fail 'cut short'
    trap '' HUP INT TERM PIPE
    /bin/sh whole || exit
    case ${root##*/} in . | ..) mkdir -p "$root" || exit ;; esac
    if [ -d "$root/" ]; then
        check "$stage/tree" "$root" && merge "$stage/tree" "$root"
    else
        named=$stage/named/${root##*/}
        mkdir -p "${root%/*}/" "$stage/named" && move_dir "$stage/tree" "$stage/named" || exit
        [ "$named" = "$stage/named/tree" ] || mv "$stage/named/tree" "$named" || exit
        place "$named" "${root%/*}"
    fi
}

case $operation in
pack) pack ;;
unpack) unpack ;;
esac
