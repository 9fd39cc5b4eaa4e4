# shellcheck shell=bash disable=SC2154
# Restores the state and runs the command, both read from the side channel, so that neither shows
# in a command line. The host joins these lines into one, so the command's lines count from 1.
IFS= read -r -d '' __errand_state <&8;
IFS= read -r -d '' BASH_EXECUTION_STRING <&8;
exec 8<&-;
shopt -s expand_aliases extglob;
eval "$__errand_state" 2>/dev/null;
builtin unset __errand_state;
builtin eval -- "$BASH_EXECUTION_STRING" 9>&-;
