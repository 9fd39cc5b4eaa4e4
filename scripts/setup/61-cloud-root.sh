#!/usr/bin/env bash
# Unpacks the trees in which the Daytona and Modal stand-ins run their sandboxes.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

[ "$(uname -s)" = Linux ] || give_up "The Daytona and Modal stand-ins need Linux namespaces."
PATH=$PATH:/usr/sbin:/sbin have ip || give_up "The Daytona and Modal stand-ins need iproute2."

# unpack ARCHIVE DIRECTORY
unpack() {
    local recipe
    [ -e "$cache/$1.recipe" ] || give_up "The Daytona and Modal stand-ins need $1."
    recipe=$(cat "$cache/$1.recipe")
    is_cached "$2" "$recipe" && return
    say "Unpacking $cache/$2"
    rm -rf "${cache:?}/$2"
    mkdir "$cache/$2"
    tar -C "$cache/$2" --anchored --exclude='./dev/*' --exclude='dev/*' -xpf "$cache/$1"
    mark_cached "$2" "$recipe"
}

unpack debian.tar cloud-root
unpack busybox.tar cloud-busybox
