#!/usr/bin/env bash
# Unpacks the Debian tree in which the Daytona and Modal stand-ins run their sandboxes.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

[ "$(uname -s)" = Linux ] || give_up "The Daytona and Modal stand-ins need Linux namespaces."
[ -e "$cache/debian.tar.recipe" ] || give_up "The Daytona and Modal stand-ins need debian.tar."
have ip || need_apt iproute2

recipe=$(cat "$cache/debian.tar.recipe")
is_cached cloud-root "$recipe" && exit
say "Unpacking $cache/cloud-root"
rm -rf "${cache:?}/cloud-root"
mkdir "$cache/cloud-root"
tar -C "$cache/cloud-root" --anchored --exclude='./dev/*' --exclude='dev/*' -xpf "$cache/debian.tar"
mark_cached cloud-root "$recipe"
