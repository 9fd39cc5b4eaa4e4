# shellcheck shell=sh
# Prints the id and the name of this shell and of each of its ancestors, the nearest first.
pid=$$
while read -r _ name _ parent _ <"/proc/$pid/stat" && [ "$parent" -gt 0 ] 2>/dev/null; do
    echo "$pid $name"
    pid=$parent
done
