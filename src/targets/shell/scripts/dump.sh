# shellcheck shell=sh disable=SC1001
# As dump.bash. The exported names have a section of their own, and functions cannot be listed.
{
  __errand_status=$?;
  \set +euxv;
} >/dev/null 2>&1;
{
  \command printf '%s\0' "${PWD-}";
  \command umask;
  \command printf '\0';
  \set;
  \command printf '\0';
  \export -p;
  \command printf '\0';
  \command alias;
  \command printf '\0\0\0end\0';
} 2>/dev/null >&9;
\exec 9>&-;
