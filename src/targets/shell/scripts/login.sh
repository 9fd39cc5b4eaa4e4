# shellcheck shell=sh disable=SC1090,SC1091,SC3044
# Defines what reads the login environment, before the first command. The host appends the calls.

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
  # What a Mac's Dock gives a program is nobody's choice, and must not beat Homebrew.
  [ "$__errand_path" != /usr/bin:/bin:/usr/sbin:/sbin ] || return 0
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

# Prints its input up to the line `: end`. A daemon that a login file started may keep it open.
__errand_until_end() {
  while IFS= read -r line; do
    printf '%s\n' "$line"
    [ "$line" != ': end' ] || break
  done
}

# If the user's shell is zsh, takes on what its login files export.
__errand_read_zsh() {
  case ${SHELL-} in */zsh) [ -x "$SHELL" ] || return 0 ;; *) return 0 ;; esac
  __errand_exports=$("$SHELL" -l -i -c '/bin/sh -c "export -p; echo : end" >&7' \
    7>&1 </dev/null >/dev/null 2>&1 | __errand_until_end)
  case $__errand_exports in
    *': end') eval "$__errand_exports" ;;
    *) __errand_note="$__errand_note zsh" ;;
  esac
}

# Completion is of no use here, and restoring its functions would slow every command.
__errand_drop_completion() {
  [ -n "${BASH_VERSION-}" ] || return 0
  [ -n "${BASH_COMPLETION_VERSINFO-}" ] || return 0
  shopt -s extdebug
  # Inside `$( )`, bash 3.2 needs the parenthesis that opens a pattern.
  # shellcheck disable=SC2046
  unset -f $(declare -F $(compgen -A function) | while read -r name _ file; do
    case $file in (*completion*) echo "$name" ;; esac
  done)
  shopt -u extdebug
}

# Prints a command to remove each alias that has the name of a program or a builtin.
__errand_list_hiding_aliases() {
  alias | {
    unalias -a
    while IFS='=' read -r name _; do
      name=${name#alias }
      name=${name#\'}
      name=${name%\'}
      # The listing also holds the later lines of an alias's value.
      case $name in '' | -* | *[!A-Za-z0-9_.,:+@%[-]*) continue ;; esac
      unset -f "$name"
      ! command -v "$name" >/dev/null || printf '\\unalias "%s"\n' "$name"
    done
  }
}

# Whether the file $1 can be sourced. If not, notes $2 for the host.
__errand_is_readable() {
  [ -r "$1" ] && [ ! -d "$1" ] && return
  __errand_note="$__errand_note $2"
  return 1
}

# Makes `exec` do nothing, for login files that hand over to another shell. Only bash allows a
# function of that name, and an alias would stay in the functions that bash keeps.
__errand_skip_exec() {
  if [ -n "${BASH_VERSION-}" ]; then
    eval 'exec() { [ "$BASH_SUBSHELL" = 0 ] || builtin exec "$@"; }'
  else
    alias exec=:
  fi
}

# Runs after the login files, however they end.
__errand_finish() {
  [ -z "${__errand_finished-}" ] || return 0
  __errand_finished=1
  set +eu
  unset -f exec
  __errand_extend_path "$__errand_path"
  eval "$(__errand_list_hiding_aliases)"
  __errand_drop_completion
}

__errand_note=
__errand_path=$PATH
HISTFILE=/dev/null
[ -z "${BASH_VERSION-}" ] || shopt -u progcomp
