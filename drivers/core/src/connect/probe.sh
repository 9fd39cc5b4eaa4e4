#!/bin/sh
# Reports the target's facts, then runs the guest or stays as a lifeline. It comes on stdin, with
# indentation and comments removed, so no string or command here may continue over a line's end.
#
# $1 marks the report's start and end, and $2 names the scratch directory. $3 is the guest's
# bootstrap, or empty for no guest, and $4 its lease. $5 is `home` if sessions start there. Fields of
# the report end with a NUL.

errand_dir=
for errand_tmp in "${TMPDIR:-}" /tmp; do
  case $errand_tmp in /*) ;; *) continue ;; esac
  if mkdir -m 700 "${errand_tmp%/}/$2" 2>/dev/null; then
    errand_dir=${errand_tmp%/}/$2
    break
  fi
done

errand_sweep() {
  trap '' EXIT HUP INT TERM PIPE
  [ -d "$errand_dir" ] || return 0
  errand_undo "$errand_dir"
  rm -rf "$errand_dir" 2>/dev/null || { chmod -R u+rwx "$errand_dir" && rm -rf "$errand_dir"; }
}
trap errand_sweep EXIT
trap 'errand_sweep; exit' HUP INT TERM PIPE

errand_home=${HOME:-}
if [ -z "$errand_home" ] && [ -r /etc/passwd ]; then
  errand_me=$(id -u)
  while IFS=: read -r _ _ errand_uid _ _ errand_path _; do
    [ "$errand_uid" = "$errand_me" ] && errand_home=$errand_path && break
  done </etc/passwd
fi
errand_cwd=${PWD:-/}
[ "$5" = home ] && [ -n "$errand_home" ] && [ -d "$errand_home/." ] && errand_cwd=$errand_home
{ read -r errand_os </proc/sys/kernel/ostype; } 2>/dev/null || errand_os=$(uname -s)
errand_python=$(command -v python3)
# On a Mac without the developer tools, Apple's python3 only opens a dialog that offers them.
if [ -x "${errand_python%/*}/xcode-select" ]; then
  "${errand_python%/*}/xcode-select" -p >/dev/null 2>&1 || errand_python=
fi
# A lent Python also stands in for one that is too old or broken.
if [ -x /.errand/python/bin/python3 ]; then
  if [ -z "$errand_python" ] || ! "$errand_python" -I -S -c 'f""' </dev/null >/dev/null 2>&1; then
    errand_python=/.errand/python/bin/python3
  fi
fi

printf '%s\000' "$1" "$errand_dir" "$errand_os" "${errand_home:-/}" "$errand_cwd" "$errand_python"
command -v bash
printf '\000%s\000' "$$"
env -0 2>/dev/null || cat "/proc/$$/environ" 2>/dev/null || env | tr '\n' '\000'
printf '\000%s\000' "$1"
[ -n "$errand_dir" ] || exit 1

# The shell outlives the guest, to clean up if that is killed, and to act as the lifeline if Python
# is too old or broken. If the `stop` FIFO exists, the guest did start, so there is no fallback.
if [ -n "$3" ] && [ -n "$errand_python" ]; then
  LC_ALL=C "$errand_python" -I -S -c "$3" "$errand_dir" "$4"
  if [ ! -d "$errand_dir" ] || [ -p "$errand_dir/stop" ]; then
    exit
  fi
fi
printf 'only the shell\000'
cat >/dev/null
