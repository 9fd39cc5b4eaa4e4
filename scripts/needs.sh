# shellcheck shell=bash
# What the setup scripts use to get what they need. Each function says what it is about to
# install, and does nothing if that is there already. Source this file.

cache=${ERRAND_TEST_CACHE:-$HOME/.cache/errand-tests}
mkdir -p "$cache"

# The tests run on the machine's own Python, also in a shell that has a virtual environment active.
if [ -n "${VIRTUAL_ENV:-}" ]; then
    PATH=:$PATH: && PATH=${PATH//":$VIRTUAL_ENV/bin:"/:} && PATH=${PATH#:} && PATH=${PATH%:}
    unset VIRTUAL_ENV
fi
# rustup's installer adds this to the PATH only in login shells.
command -v cargo >/dev/null || PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin

say() {
    printf '==> %s\n' "$*" >&2
}

have() {
    command -v "$1" >/dev/null
}

# Ends a setup script whose need cannot be met here. Its tests then skip; in CI that is a failure.
give_up() {
    say "$*"
    [ "${CI:-}" != true ]
    exit
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

can_run_a_cluster() {
    [ -z "${ERRAND_TEST_NO_CLUSTER:-}" ] && [ "$(id -u)" = 0 ] && [ -d /sys/fs/cgroup/cpuset ]
}

# need_apt PACKAGE...: asks first, unless CI=true.
need_apt() {
    local answer=y packages
    packages=$(printf '%s\n' "$@" | sort -u | xargs)
    say "These system packages are wanted: $packages"
    have apt-get || give_up "There is no apt here. Install them by other means."
    [ "$(id -u)" = 0 ] || have sudo || give_up "There is no sudo here. Have root install them."
    if [ "${CI:-}" != true ]; then
        printf 'Install them with apt, as root? [y/N] ' >&2
        read -r answer || answer=n
    fi
    [[ $answer = [yY]* ]] || give_up "Nothing was installed. What needs them is skipped."
    # shellcheck disable=SC2086
    as_root "$(dirname "${BASH_SOURCE[0]}")/install-packages" $packages
}

# is_cached NAME RECIPE: whether $cache/NAME was finished, and made from this recipe.
is_cached() {
    [ -e "$cache/$1" ] && [ "$(cat "$cache/$1.recipe" 2>/dev/null)" = "$2" ]
}

# mark_cached NAME RECIPE
mark_cached() {
    printf '%s\n' "$2" >"$cache/$1.recipe"
}

# need_venv NAME REQUIREMENT==VERSION...: makes the virtual environment $cache/NAME.
need_venv() {
    local name=$1
    shift
    is_cached "$name" "$*" && return
    say "Installing with pip, in $cache/$name: $*"
    python3 -c 'import ensurepip' 2>/dev/null || give_up "This Python cannot make a venv. Install python3-venv."
    python3 -m venv --clear "$cache/$name"
    "$cache/$name/bin/pip" install --quiet --no-cache-dir --disable-pip-version-check "$@"
    mark_cached "$name" "$*"
}

# conda_create DIRECTORY ARGUMENT...: makes an environment of conda-forge's packages.
conda_create() {
    have micromamba || give_up "There is no micromamba here. Install it, or else these: ${*:2}"
    # micromamba keeps its downloads, and a list of environments, in the home directory.
    mkdir -p "$cache/conda"
    HOME=$cache/conda XDG_CACHE_HOME=$cache/conda MAMBA_ROOT_PREFIX=$cache/conda \
        micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$@"
}

# need_conda NAME PACKAGE=VERSION...: makes the conda-forge environment $cache/NAME.
need_conda() {
    local name=$1
    shift
    is_cached "$name" "$*" && return
    say "Installing from conda-forge, in $cache/$name: $*"
    rm -rf "${cache:?}/$name"
    conda_create "$cache/$name" "$@"
    mark_cached "$name" "$*"
}
