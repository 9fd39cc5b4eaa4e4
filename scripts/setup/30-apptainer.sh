#!/usr/bin/env bash
# Gets Apptainer, unless one is installed, and unpacks the test images for it in the cache:
# debian.dir as a directory, busybox.sif, and a SIF of each built image.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

[ "$(uname -s)" = Linux ] || give_up "Apptainer runs only on Linux."
[ -e "$cache/debian.tar" ] || give_up "The Apptainer tests need the test images."

if ! have apptainer && ! have singularity; then
    need_conda apptainer apptainer=1.4.5
    PATH=$PATH:$cache/apptainer/bin
fi
program=$(command -v apptainer || command -v singularity)

# unpack NAME DIRECTORY
unpack() {
    rm -rf "$2"
    mkdir "$2"
    tar -xf "$cache/$1.tar" -C "$2" --exclude='./dev/*' --exclude='dev/*'
}

recipe=$(cat "$cache/debian.tar.recipe")
if ! is_cached debian.dir "$recipe"; then
    say "Unpacking $cache/debian.dir"
    unpack debian "$cache/debian.dir"
    mark_cached debian.dir "$recipe"
fi
if ! is_cached busybox.sif "$recipe"; then
    say "Building $cache/busybox.sif"
    unpack busybox "$cache/busybox.dir"
    "$program" --silent build --force "$cache/busybox.sif" "$cache/busybox.dir"
    rm -rf "$cache/busybox.dir"
    mark_cached busybox.sif "$recipe"
fi
for name in dev service testbed; do
    recipe=$(cat "$cache/$name.image.recipe" 2>/dev/null) || continue
    is_cached "$name.sif" "$recipe" && continue
    say "Building $cache/$name.sif"
    # As in a plain user's build, the files have one owner.
    "$program" --silent build --force --disable-cache --mksquashfs-args '-comp lz4 -all-root' \
        "$cache/$name.sif" "docker-archive:$cache/$name.image"
    mark_cached "$name.sif" "$recipe"
done
