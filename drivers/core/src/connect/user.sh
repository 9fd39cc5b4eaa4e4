#!/bin/sh
# Prints three lines: this process's UID:GID, the id of the user $1, and that user's groups, the main
# one first. A number need not be in passwd.
echo "$(id -u):$(id -g)"
name=$1
case $1 in *[!0-9]*) ;; *)
    # Not every id takes a number.
    while IFS=: read -r entry _ uid _; do
        [ "$uid" = "$1" ] && name=$entry && break
    done </etc/passwd
    id -u "$name" >/dev/null 2>&1 || exec printf '%s\n0\n' "$1"
    ;;
esac
id -u "$name" && id -G "$name"
