#!/usr/bin/env bash
# Builds the root filesystems debian.tar and busybox.tar in the cache, from Debian's packages,
# and imports them into the engine as errand-test:debian and errand-test:busybox.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

suite=bookworm
packages=python3,python3-venv,python3-pip,procps,openssh-server,dropbear-bin,fish,tcsh,git
packages+=,netcat-openbsd,busybox-static,nano,apt,sudo

engine_runs() {
    docker version >/dev/null 2>&1
}

bootstrap_debian() {
    mmdebstrap --quiet --variant=essential --format=tar --include="$packages" \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
        --dpkgopt='path-exclude=/usr/share/man/*' "$suite" "$1"
}

export_debian() {
    engine_runs || give_up "The test images need mmdebstrap or a running Docker engine."
    local name=errand-test-build-$$ status=0
    docker run --name "$name" -e DEBIAN_FRONTEND=noninteractive "debian:$suite-slim" sh -c \
        "apt-get -qq update && apt-get -qq install --no-install-recommends ${packages//,/ }" \
        >/dev/null && docker export --output "$1" "$name" || status=$?
    docker rm --force "$name" >/dev/null
    return "$status"
}

# Packs the Debian tree's static BusyBox, with a link for each applet and nothing else.
pack_busybox() {
    local root applet
    root=$(mktemp -d)
    mkdir -p "$root"/{bin,dev,etc,home,proc,root,sys,tmp,var/tmp}
    chmod 755 "$root"
    chmod 1777 "$root/tmp" "$root/var/tmp"
    tar -xOf "$cache/debian.tar" "$(tar -tf "$cache/debian.tar" | grep 'bin/busybox$')" \
        >"$root/bin/busybox"
    chmod 755 "$root/bin/busybox"
    for applet in $("$root/bin/busybox" --list 2>/dev/null ||
        docker run --rm errand-test:debian busybox --list); do
        [ "$applet" = busybox ] || ln -s busybox "$root/bin/$applet"
    done
    echo 'root:x:0:0:root:/root:/bin/sh' >"$root/etc/passwd"
    echo 'root:x:0:' >"$root/etc/group"
    tar -C "$root" --owner=0 --group=0 -cf "$1" .
    rm -rf "$root"
}

# need_image NAME BUILDER
need_image() {
    local tar=$cache/$1.tar image=errand-test:$1 recipe="$suite $packages" label
    if ! is_cached "$1.tar" "$recipe"; then
        say "Building $tar from Debian's packages"
        "$2" "$tar.$$"
        mv "$tar.$$" "$tar"
        mark_cached "$1.tar" "$recipe"
    fi
    engine_runs || return 0
    label=$(printf %s "$recipe" | cksum | cut -d' ' -f1)
    [ "$(docker image inspect --format '{{.Config.Labels.recipe}}' "$image" 2>/dev/null)" = "$label" ] &&
        return
    say "Importing the image $image"
    docker import --change "LABEL recipe=$label" --change 'CMD ["/bin/sh"]' \
        --change 'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' \
        "$tar" "$image" >/dev/null
}

if have mmdebstrap; then need_image debian bootstrap_debian; else need_image debian export_debian; fi
need_image busybox pack_busybox
engine_runs || give_up "No Docker engine answers. Start one to test the container and SSH backends."
