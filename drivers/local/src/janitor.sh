# shellcheck shell=sh
# Removes the directory $1 once errand and every keeper have let go of stdin.
trap '' HUP INT TERM
read -r _
rm -rf -- "$1" || { chmod -R u+rwx "$1"; rm -rf -- "$1"; }
