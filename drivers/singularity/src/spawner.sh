#!/bin/sh
# The container's main process. It starts programs for the host, and ends the container by exiting.
#
# Orders come on the FIFO /.errand/door, as a word and the name of a call. The host has put the
# call's FIFOs NAME.in, NAME.out and NAME.err, and its command NAME.sh, beside that FIFO.
#
# $1 is the seconds between checks for running programs. The container ends after $2 idle checks in
# a row or, if $2 is 0, when its stdin ends. $3, $4 and $5 are the image's user, its HOME and the
# directory to start in, if it has them.

errand_home=$4
if [ -z "$errand_home" ] && [ -n "$3" ]; then
  # Apptainer replaces the entry that has the id of the host's user.
  errand_home=/home/$3
  while IFS=: read -r errand_name _ errand_uid _ _ errand_path _; do
    case $3 in "$errand_name" | "$errand_uid") [ ! -d "$errand_path" ] || errand_home=$errand_path ;; esac
  done 2>/dev/null </etc/passwd
fi
export HOME=/root
case $errand_home in /?*) [ ! -w "$errand_home/." ] || HOME=$errand_home ;; esac
cd "${5:-/}" 2>/dev/null || cd / || exit
exec 3<>/.errand/door 4<&0 </dev/null
trap : HUP INT TERM

# Whether anything runs but init, this shell and its timer. A session always has a shell running.
errand_busy() {
  for errand_entry in /proc/[0-9]*; do
    errand_pid=${errand_entry#/proc/}
    case $errand_pid in 1 | "$$" | "$errand_timer") continue ;; esac
    { read -r errand_stat <"$errand_entry/stat"; } 2>/dev/null || continue
    errand_stat=${errand_stat##*) }
    case $errand_stat in Z* | ?" $errand_timer "*) ;; *) return 0 ;; esac
  done
  return 1
}

# Opens each FIFO read-write first, so that no open blocks if the host has died.
errand_connect() {
  exec 5<>"$1.in" 6<>"$1.out" 7<>"$1.err"
  exec <"$1.in" >"$1.out" 2>"$1.err" 3<&- 4<&- 5<&- 6<&- 7<&-
}

errand_run() {
  errand_connect "$errand_call"
  # shellcheck disable=SC2016
  exec sh -c 'sh -c "kill -s PIPE $$; . $1"; :' sh "$errand_call.sh"
}

# At a limit on processes a fork fails, and `command eval` keeps that from ending this shell.
errand_tick() {
  command eval "{ command eval 'sleep $1'; echo tick >&3; } &" 2>/dev/null || echo tick >&3
  errand_timer=${!:-0}
}

if [ "$2" = 0 ]; then
  (
    while read -r _ <&4; do :; done
    # Give the guest time to end its processes cleanly.
    sleep 2
    echo stop >&3
  ) &
fi

errand_idle=0
errand_tick "$1"
while :; do
  read -r errand_order errand_call <&3 || continue
  errand_call=/.errand/$errand_call
  case $errand_order in
    run)
      errand_idle=0
      # A program started with `&` ignores SIGINT permanently. So it starts in the foreground, and
      # then kills the intermediate shell, which lets this loop continue.
      command eval '(errand_run)'
      ;;
    busy)
      errand_answer=n
      errand_busy && errand_answer=y
      command eval "(errand_connect \"\$errand_call\" && printf $errand_answer)"
      ;;
    retire) errand_busy || exit 0 ;;
    stop) exit 0 ;;
    tick)
      [ -p /.errand/door ] || exit 0
      if errand_busy; then errand_idle=0; else errand_idle=$((errand_idle + 1)); fi
      [ "$2" = 0 ] || [ "$errand_idle" -le "$2" ] || exit 0
      errand_tick "$1"
      ;;
  esac
done
