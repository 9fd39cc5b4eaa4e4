# shellcheck shell=sh
# Starts children that are hard to end, lists them in the file `pids`, and says "up".
# shellcheck disable=SC2016
child='echo $$ >>pids; exec sleep 300'
: >pids
sh -c "$child" &
sh -c "trap '' TERM; $child" &
if command -v setsid >/dev/null; then
    setsid sh -c "$child" &
    (setsid env -i /bin/sh -c "trap '' TERM; $child" </dev/null >/dev/null 2>&1 &)
else
    (sh -c "$child" &)
    (sh -c "$child" &)
fi
until [ "$(wc -l <pids)" -ge 4 ]; do sleep 0.05; done
echo up
