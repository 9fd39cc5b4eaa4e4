#!/bin/sh
# Reports the target's facts, and then runs the guest or stays as a lifeline. It comes on stdin, with
# indentation and comments removed.
#
# $1 marks the report's start and end, and $2 names the scratch directory. $3 is `home` if sessions
# start there. $4 is the guest's version, and $5 its lease. $6 says how the guest gets here, and $7
# is its path if it is here already. Then come the processor, the size and the SHA-256 of each guest
# that the host can send.
#
# Each field of the report ends with a NUL, and so does each word that follows it: `send MACHINE`
# asks for a guest's bytes, `guest PATH` is that guest's greeting, and `shell REASON` says that
# there is none.

errand_mark=$1 errand_name=$2 errand_start=$3 errand_version=$4 errand_lease=$5
errand_delivery=$6 errand_given=$7 errand_dir='' errand_copy=''
shift 7
for errand_tmp in "${TMPDIR:-}" /tmp; do
  case $errand_tmp in /*) ;; *) continue ;; esac
  if mkdir -m 700 "${errand_tmp%/}/$errand_name" 2>/dev/null; then
    errand_dir=${errand_tmp%/}/$errand_name
    break
  fi
done

# The traps call it.
# shellcheck disable=SC2317
errand_sweep() {
  trap '' EXIT HUP INT TERM PIPE
  [ ! -e "$errand_copy" ] || rm -f "$errand_copy"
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
[ "$errand_start" = home ] && [ -n "$errand_home" ] && [ -d "$errand_home/." ] && errand_cwd=$errand_home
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

printf '%s\000' "$errand_mark" "$errand_dir" "$errand_os" "${errand_home:-/}" "$errand_cwd" "$errand_python"
command -v bash
printf '\000'
env -0 2>/dev/null || cat "/proc/$$/environ" 2>/dev/null || env | tr '\n' '\000'
printf '\000%s\000' "$errand_mark"
[ -n "$errand_dir" ] || exit 1

# Tells the host why there is no guest, and stays as the lifeline.
errand_serve_alone() {
  printf 'shell %s\000' "$*"
  cat >/dev/null
  exit
}

# PROGRAM COPY. The shell outlives the guest, to clean up if that is killed. This returns only if
# the guest did not start, which shows in its having made no `stop` FIFO.
errand_run_guest() {
  "$1" serve "$errand_version" "$errand_dir" "$errand_lease" "$2"
  if [ ! -d "$errand_dir" ] || [ -p "$errand_dir/stop" ]; then
    exit
  fi
}

# DIRECTORY. Makes the file `errand_copy` there, and succeeds if programs can run from it. Only a
# trial tells, since not every shell's `test -x` knows of noexec mounts.
errand_prepare_copy() {
  case $1 in /*) ;; *) return 1 ;; esac
  (umask 077 && set -C && echo : >"${1%/}/$errand_name.guest") 2>/dev/null || return
  errand_copy=${1%/}/$errand_name.guest
  chmod 700 "$errand_copy" && "$errand_copy" 2>/dev/null && return
  rm -f "$errand_copy"
  return 1
}

errand_receive_copy() {
  printf 'send %s\000' "$errand_machine"
  head -c "$errand_size" >"$errand_copy" && return
  rm -f "$errand_copy"
  errand_serve_alone fails
}

# Runs the guest from the account's cache, after checking it or sending it there.
errand_run_cached() {
  errand_cache=${XDG_CACHE_HOME:-$errand_home/.cache}/errand/guests
  errand_cached=$errand_cache/$errand_sum
  [ -d "$errand_home" ] && command -v sha256sum >/dev/null || return
  [ -d "$errand_cache" ] || (umask 077 && mkdir -p "$errand_cache") 2>/dev/null || return
  # shellcheck disable=SC3067
  [ -O "$errand_cache" ] || return
  if [ -f "$errand_cached" ] && [ "$(sha256sum <"$errand_cached")" = "$errand_sum  -" ]; then
    errand_run_guest "$errand_cached" cached
    return
  fi
  # The guest arrives in the scratch directory first, since a home may be over its quota.
  errand_copy=$errand_dir/guest
  errand_receive_copy
  find "$errand_cache" -type f -mtime +30 -exec rm -f {} + 2>/dev/null
  errand_received=$errand_copy errand_copy=''
  if errand_prepare_copy "$errand_cache" && cat "$errand_received" >"$errand_copy" &&
    mv -f "$errand_copy" "$errand_cached"; then
    rm -f "$errand_received"
    errand_run_guest "$errand_cached" cached
    errand_serve_alone fails
  fi
  rm -f "$errand_copy"
}

case $errand_delivery in
none) errand_serve_alone unwanted ;;
named)
  case $errand_given in /*) ;; *) errand_given=$errand_home/${errand_given#\~/} ;; esac
  errand_run_guest "$errand_given" given
  errand_serve_alone named
  ;;
placed) [ ! -x "$errand_given" ] || errand_run_guest "$errand_given" given ;;
esac

[ "$errand_os" = Linux ] || errand_serve_alone system "$errand_os"
errand_machine=$(uname -m)
while [ $# -gt 0 ] && [ "$1" != "$errand_machine" ]; do shift 3; done
[ $# -gt 0 ] || errand_serve_alone machine "$errand_machine"
errand_size=$2 errand_sum=$3 errand_received=
[ "$errand_delivery" != cached ] || errand_run_cached

for errand_place in "$errand_dir" /dev/shm /var/tmp "${XDG_RUNTIME_DIR:-}" "$errand_home" "$errand_cwd"; do
  errand_prepare_copy "$errand_place" || continue
  if [ -n "$errand_received" ]; then
    cat "$errand_received" >"$errand_copy" && rm -f "$errand_received"
  else
    errand_receive_copy
  fi
  errand_run_guest "$errand_copy" temporary
  rm -f "$errand_copy"
  errand_serve_alone fails
done
errand_serve_alone place
