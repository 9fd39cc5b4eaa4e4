# shellcheck shell=sh
# Succeeds if no process that the file `pids` lists is alive. A zombie is not.
while read -r pid; do
    if [ -d /proc/self ]; then
        grep -qs '^State:.[^ZX]' "/proc/$pid/status" && exit 1
    else
        kill -0 "$pid" 2>/dev/null && exit 1
    fi
done <pids
test -s pids
