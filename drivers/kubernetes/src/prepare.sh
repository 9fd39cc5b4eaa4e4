#!/bin/sh
# Usage: prepare.sh IMAGE NO_HOMES [SOURCE DIRECTORY]...
# Runs in the image before the sandbox's container does, as the same user. It copies each SOURCE of
# the image to the volume that will cover it, and tells errand what it found.
image=$1 no_homes=$2 uid=$(id -u)
shift 2

tell() {
    printf '%s %s\n' "$1" "$2" >>/dev/termination-log
}

case " $no_homes " in *" $HOME "*) HOME=/root ;; esac
case $HOME in /*) HOME=${HOME%/} ;; *) HOME=/root ;; esac
tell home "$HOME"

claim=/.errand/data
if [ -e "$claim/image" ]; then
    read -r first <"$claim/image"
    [ "$first" = "$image" ] || tell image "$first"
elif [ -w "$claim" ]; then
    [ "$HOME" = /root ] || [ -z "$(ls -A "$claim/home" 2>/dev/null)" ] || tell old-home /root
    printf '%s\n' "$image" >"$claim/image"
fi

while [ $# -gt 0 ]; do
    errand_seed "$1" "$2" || exit
    case $HOME/ in "$1"/*) mkdir -p "$2${HOME#"$1"}" 2>/dev/null ;; esac
    # A volume's own directory is root's.
    [ "$uid" = 0 ] || [ ! -e "$2/.git" ] || tell repository "$1"
    shift 2
done

if [ -d /.errand/errand-passwd ]; then
    is_listed=
    while IFS= read -r entry || [ -n "$entry" ]; do
        printf '%s\n' "$entry"
        case ${entry#*:*:} in "$uid":*) is_listed=yes ;; esac
    done 2>/dev/null </etc/passwd >/.errand/errand-passwd/passwd
    [ -n "$is_listed" ] || echo "user$uid:x:$uid:$(id -g)::$HOME:/bin/sh" >>/.errand/errand-passwd/passwd
fi
