# shellcheck shell=bash disable=SC1001,SC2064
# Starts the EXIT trap. After an `exit` inside a function, bash 5.2 runs the trap in that function,
# where locals hide the shell's variables and the side channel, an empty file, is still saved as
# descriptor 10. In any other case 10 is the stdin that this block saves.
{
  \builtin set +euxv;
  \builtin trap - DEBUG ERR RETURN;
  if [[ ${FUNCNAME-} && -f /dev/fd/10 && ! -s /dev/fd/10 ]]; then
    # If a child can see 10, it is a file of the command's own.
    # An `eval` that fails under `set -e` drops the locals. The host puts dump.bash in place of DUMP.
    BASH_ENV='' "$BASH" -c ': >&10' || (
      \builtin trap DUMP EXIT;
      \builtin set -e;
      \builtin eval '\builtin false';
    ) 9>&10;
    # Descriptor 9 may be the command's own too, and must not get the dump that follows.
    \builtin unset -f exec;
    \exec 9>&-;
  fi;
} </dev/null >/dev/null 2>&1;
