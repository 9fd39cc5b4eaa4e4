# shellcheck shell=sh
# Cleans up $1 after errand. Stdin and stdout are pipes to read from: errand alone holds the second
# open, and its supervisors also hold the first.
trap '' HUP INT TERM
exec 3<&1 >/dev/null
read -r _ <&3
errand_undo "$1"
read -r _
rm -rf -- "$1" || { chmod -R u+rwx "$1"; rm -rf -- "$1"; }
