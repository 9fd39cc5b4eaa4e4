# shellcheck shell=bash
# What the setup scripts use to get what they need. Each function says what it is about to
# install, and does nothing if that is there already. Source this file.

cache=${ERRAND_TEST_CACHE:-$HOME/.cache/errand-tests}
mkdir -p "$cache"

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

# need_apt PACKAGE...
need_apt() {
    have apt-get || give_up "There is no apt here. Install these by other means: $*"
    local package absent=()
    for package; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
            absent+=("$package")
    done
    [ ${#absent[@]} -gt 0 ] || return 0
    say "Installing with apt: ${absent[*]}"
    # One unreachable source should not stop an install from the others.
    as_root apt-get -qq update || true
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 \
        install --no-install-recommends "${absent[@]}" >/dev/null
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
    python3 -c 'import ensurepip' 2>/dev/null || need_apt python3-venv
    python3 -m venv --clear "$cache/$name"
    "$cache/$name/bin/pip" install --quiet --disable-pip-version-check "$@"
    mark_cached "$name" "$*"
}

# need_conda NAME PACKAGE=VERSION...: makes the conda-forge environment $cache/NAME.
need_conda() {
    local name=$1
    shift
    is_cached "$name" "$*" && return
    have micromamba || give_up "There is no micromamba here. Install it, or else these: $*"
    say "Installing from conda-forge, in $cache/$name: $*"
    rm -rf "${cache:?}/$name"
    micromamba create --quiet --yes --prefix "$cache/$name" --override-channels \
        --channel conda-forge "$@"
    mark_cached "$name" "$*"
}
