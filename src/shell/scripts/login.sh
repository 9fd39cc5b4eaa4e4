# shellcheck shell=sh disable=SC1090,SC1091,SC3044
# Defines what reads the login environment, once a session. The host appends the calls.

# Appends the directories of the list $1 that PATH lacks.
__errand_extend_path() {
  __errand_rest=$1:
  while [ -n "$__errand_rest" ]; do
    __errand_dir=${__errand_rest%%:*}
    __errand_rest=${__errand_rest#*:}
    case :$PATH: in
      *:"$__errand_dir":*) ;;
      *) [ -z "$__errand_dir" ] || PATH=$PATH:$__errand_dir ;;
    esac
  done
}

# /etc/profile often resets PATH, which would lose an image's own directories.
__errand_system_profile() {
  [ -r /etc/profile ] || return 0
  . /etc/profile
  __errand_profile_path=$PATH
  PATH=$__errand_path
  __errand_extend_path "$__errand_profile_path"
}

# Sets __errand_profile to the file that a login shell would read, and __errand_rc to ~/.bashrc
# unless that file reads it already. The host sources them, outside any function.
__errand_find_user_files() {
  __errand_profile=/dev/null
  __errand_rc=/dev/null
  for __errand_file in ${BASH_VERSION:+.bash_profile .bash_login} .profile; do
    if [ -r "$HOME/$__errand_file" ]; then
      __errand_profile=$HOME/$__errand_file
      break
    fi
  done
  [ -n "${BASH_VERSION-}" ] && [ -r "$HOME/.bashrc" ] || return 0
  while read -r __errand_line; do
    case $__errand_line in
      '#'*) ;;
      *.bashrc*) return 0 ;;
    esac
  done <"$__errand_profile"
  __errand_rc=$HOME/.bashrc
}

# Completion is of no use here, and restoring its functions would slow every command.
__errand_drop_completion() {
  [ -n "${BASH_VERSION-}" ] || return 0
  [ -n "${BASH_COMPLETION_VERSINFO-}" ] || return 0
  shopt -s extdebug
  # shellcheck disable=SC2046
  unset -f $(declare -F $(compgen -A function) | while read -r name _ file; do
    case $file in *completion*) echo "$name" ;; esac
  done)
  shopt -u extdebug
}

__errand_path=$PATH
HISTFILE=/dev/null
[ -z "${BASH_VERSION-}" ] || shopt -u progcomp
