# shellcheck shell=sh
# Waits for the end of errand, which holds the other end of stdin. If the record, $1, is then still
# there, errand was killed, and the program, $2, must finish its work. $3 is the library to preload,
# and $4 the variable that makes the program sweep.
trap '' HUP INT TERM
program=$2
# On Linux that path goes with errand's process.
case $program in /proc/*) exec 3<"$program" && program=/proc/self/fd/3 ;; esac
read -r _
[ -e "$1" ] && export "$4=$1" && LD_PRELOAD=$3 exec "$program"
