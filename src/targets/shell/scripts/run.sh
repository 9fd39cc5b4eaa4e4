# shellcheck shell=sh disable=SC2154
# As run.bash, for a target with no bash. The state also sets the command's variable.
eval "$(command -p cat <&8 2>/dev/null || cat <&8)" 2>/dev/null;
exec 8<&-;
eval "\unset __errand_command; $__errand_command" 9>&-;
