# shellcheck shell=sh
# Runs bubblewrap, $2, on the host, and then removes the session's directory, $1, and the cgroups that
# its file `groups` names. $3 has the options of systemd-run, if that is to make a group. Stderr is a
# socket whose other end errand holds. Once that closes, the guest gets some seconds to finish its writes.
dir=$1 program=$2 scope=$3
shift 3
(
  read -r _
  sleep 7
  kill -s TERM -- "-$$"
) <&2 >/dev/null 2>&1 &
trap : HUP INT TERM PIPE
exec 4<"$dir/arguments" 5>"$dir/info" 6<"$dir/filter"
# Where no limit can be applied, errand finds that out for itself.
# shellcheck disable=SC2086
[ -z "$scope" ] || systemd-run --user --scope --quiet --collect $scope -- "$program" --args 4 --info-fd 5 "$@"
[ -s "$dir/info" ] || (
  while IFS= read -r entry; do echo 0 >"$entry"; done <"$dir/groups" 2>/dev/null
  exec "$program" --args 4 --info-fd 5 "$@"
)
exec </dev/null >/dev/null 2>&1
trap '' HUP INT TERM
kill -s TERM -- "-$$"
set --
while IFS= read -r entry; do set -- "$@" "${entry%/*}"; done <"$dir/groups"
# The sandbox's last processes may still be writing, or dying.
for _ in 1 2 3; do
  rm -rf -- "$dir" && break
  chmod -R u+rwx "$dir"
done
for _ in 1 2 3 4 5; do
  [ $# = 0 ] || rmdir -- "$@"
  for group; do [ ! -d "$group" ] || { sleep 0.1; continue 2; }; done
  break
done
