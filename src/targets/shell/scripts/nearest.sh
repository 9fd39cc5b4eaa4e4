# shellcheck shell=sh
# Prints the nearest directory at or above $1 that can be entered.
dir=$1
while [ -n "$dir" ] && ! cd "$dir" 2>/dev/null; do
  dir=${dir%/*}
done
printf %s "${dir:-/}"
