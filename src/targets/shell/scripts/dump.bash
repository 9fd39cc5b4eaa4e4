# shellcheck shell=bash disable=SC1001
# Writes the state to the side channel, in NUL-ended sections, with builtins alone. It runs after
# the command and from the EXIT trap, where the command's aliases apply: hence the backslashes.
{
  __errand_status=$?;
  \builtin set +euxv;
  \builtin trap - DEBUG ERR RETURN;
} >/dev/null 2>&1;
{
  \builtin printf '%s\0' "${PWD-}";
  \builtin umask;
  \builtin printf '\0';
  \builtin shopt -p extglob;
  # Older versions put a byte 1 before each byte 1 and 127. This shows the host whether to undo that.
  __errand_one=$'\001';
  if ((BASH_VERSINFO[0] > 3)); then
    \builtin declare -p;
  else
    # Only this lists a variable that is exported and has no value.
    \builtin export -p;
    \builtin compgen -v | while IFS= \builtin read -r __errand_name; do
      \builtin declare -p "$__errand_name";
    done;
  fi;
  \builtin printf '\0\0';
  \builtin alias -p;
  \builtin printf '\0';
  \builtin declare -F;
  \builtin printf '\0';
  \builtin declare -f;
  \builtin printf '\0end\0';
  \builtin unset -f exec;
} 2>/dev/null >&9;
# After `command exec`, bash 3.2 never exits.
\exec 9>&-;
