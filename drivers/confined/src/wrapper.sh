# shellcheck shell=sh
# Runs bubblewrap, $2, on the host, and then removes the session's directory, $1. Stderr is a socket
# whose other end errand holds. Once that closes, the guest gets some seconds to finish its writes.
dir=$1 program=$2
shift 2
(
  read -r _
  sleep 7
  kill -s TERM -- "-$$"
) <&2 >/dev/null 2>&1 &
trap : HUP INT TERM PIPE
"$program" --args 4 --info-fd 5 "$@" 4<"$dir/arguments" 5>"$dir/info"
exec </dev/null >/dev/null 2>&1
trap '' HUP INT TERM
kill -s TERM -- "-$$"
# The sandbox's last processes may still be writing.
for _ in 1 2 3; do
  rm -rf -- "$dir" && break
  chmod -R u+rwx "$dir"
done
