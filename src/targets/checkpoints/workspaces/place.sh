# shellcheck shell=sh
# Looks after the directory that holds a copy of a project. The file .mark there has the copy's token
# once the copy is whole.
#
#   find DIR TOKEN             prints "found" if that copy is there
#   clear DIR TOKEN SPENT...   makes DIR anew; prints where an unknown copy has been moved
#   seal DIR TOKEN             marks the copy as whole
#   remove DIR TOKEN           removes that copy
#
# With LATER set, it does not wait for files to be removed.
set -e
action=$1 dir=$2 token=$3 mark=
shift 3
[ ! -f "$dir/.mark" ] || read -r mark <"$dir/.mark" || :

empty_the_trash() {
    rm -rf "$dir".gone.* 2>/dev/null || { chmod -R u+rwx "$dir".gone.* && rm -rf "$dir".gone.*; }
}

remove() {
    mv "$dir" "$dir.gone.$token"
    if [ -n "${LATER-}" ]; then
        # A redirection of the function alone would keep the pipes open, and errand waiting.
        (exec >/dev/null 2>&1 && empty_the_trash) &
    else
        empty_the_trash
    fi
}

case $action in
find) [ "$mark" != "$token" ] || echo found ;;
clear)
    for spent in filling "$@"; do
        if [ "$mark" = "$spent" ] && [ -e "$dir" ]; then remove; fi
    done
    # It may hold work that this errand knows nothing of.
    if [ -e "$dir" ]; then
        mv "$dir" "$dir.old.$token"
        printf '%s\n' "$dir.old.$token"
    fi
    mkdir -p "$dir"
    chmod 700 "$dir"
    echo filling >"$dir/.mark"
    ;;
seal) echo "$token" >"$dir/.mark" ;;
remove) [ "$mark" != "$token" ] || remove ;;
esac
