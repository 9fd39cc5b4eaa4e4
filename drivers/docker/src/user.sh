#!/bin/sh
# Usage: user.sh USER[:GROUP] HOME DIRECTORY...
# As root, prepares a container for its user: gives it the directories, which the engine gives to
# root, and a name if it is only a number. If HOME is empty, such a user gets a new one.
user=$1 uid=${1%%:*} gid=0 home=$2
shift 2
case $user in *:*) gid=${user#*:} ;; esac
[ $# = 0 ] || chown -- "$user" "$@" || exit

# lacks FILE ID
lacks() {
    case $2 in '' | *[!0-9]*) return 1 ;; esac
    [ -w "$1" ] || return 1
    while IFS=: read -r _ _ id _ || [ -n "$id" ]; do
        [ "$id" != "$2" ] || return 1
    done <"$1"
}

# append FILE LINE
append() {
    [ -z "$(tail -c 1 "$1")" ] || echo >>"$1"
    printf '%s\n' "$2" >>"$1"
}

if lacks /etc/group "$gid"; then
    append /etc/group "group$gid:x:$gid:"
fi
if lacks /etc/passwd "$uid"; then
    case $gid in *[!0-9]*) gid=0 ;; esac
    if [ -z "$home" ]; then
        home=/home/user$uid
        mkdir -p "$home" && chown -- "$user" "$home"
    fi
    append /etc/passwd "user$uid:x:$uid:$gid::$home:/bin/sh"
fi
