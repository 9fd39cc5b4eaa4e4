# shellcheck shell=sh disable=SC2154
# Copies this channel's stdin to the FIFO $link. It is one compound command, so that the shell has
# read all of it before the data comes. Opening read-write first keeps the open from blocking.
{
    [ -p "$link" ] || exit
    exec 3<>"$link"
    exec 4>"$link" 3<&-
    printf '\036%sready\n' "$nonce"
    cat >&4
    exit
}
