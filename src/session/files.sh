#!/bin/sh
# Usage: files.sh OPERATION PATH WORD. The paths are absolute.
# A failure is a line on stderr that ends in the C library's words for it.
operation=$1 path=$2 word=$3

fail() {
    echo "$1" >&2
    exit 1
}

is_a_directory() {
    [ -d "$1" ] && [ ! -L "$1" ]
}

[ "$operation" = mkdir ] || ls -d "$path" >/dev/null || exit
case $operation in
mkdir) mkdir -p "$path" ;;
remove) rm -rf "$path" ;;
chown) chown -h -- "$word" "$path" ;;
readlink)
    [ -L "$path" ] || fail 'Not a symbolic link'
    readlink -n "$path"
    ;;
rename)
    # shellcheck disable=SC3013
    if is_a_directory "$word"; then
        [ ! "$path" -ef "$word" ] || [ -L "$path" ] || exit 0
        is_a_directory "$path" || fail 'Is a directory'
        case $word in "${path%/}"/*) fail 'cannot move a directory into itself' ;; esac
        rmdir "$word" || exit
    elif is_a_directory "$path" && { [ -e "$word" ] || [ -L "$word" ]; }; then
        fail 'Not a directory'
    elif [ "$path" = "$word" ]; then
        exit 0
    elif [ -d "$word" ]; then
        # mv would follow this link, and move the file into that directory.
        rm "$word" || exit
    fi
    mv -f "$path" "$word"
    ;;
esac
