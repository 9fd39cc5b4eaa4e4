#!/usr/bin/env bash
# Builds the images of tests/images on top of errand-test:debian, and saves each in the cache.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

sources=$(cd "$(dirname "$0")/../../tests/images" && pwd)
base=$(docker image inspect --format '{{.Id}}' errand-test:debian 2>/dev/null) ||
    give_up "The built images need a Docker engine with errand-test:debian."
[ "$(uname -s)" = Linux ] || give_up "The built images need Linux, whose conda goes into one."
recipe="$base $(find "$sources" -type f -print0 | sort -z | xargs -0 cat "$0" | cksum)"
context=$cache/image-context
trap 'rm -rf "$context"' EXIT

# install_conda PREFIX PACKAGE=VERSION...: installs in the context what will be at /opt/PREFIX.
install_conda() {
    conda_create "$context/$1" --relocate-prefix "/opt/$1" "${@:2}"
}

for name in dev service testbed; do
    image=errand-test:$name
    is_cached "$name.image" "$recipe" && docker image inspect "$image" >/dev/null 2>&1 && continue
    say "Building the image $image"
    rm -rf "$context"
    cp -R "$sources" "$context"
    if [ "$name" = testbed ]; then
        install_conda conda conda=24 python=3.11
        install_conda conda/envs/testbed python=3.9 pytest=8
    fi
    docker build --quiet --force-rm --network none --file "$context/$name.Dockerfile" \
        --tag "$image" --tag "localhost/$image" "$context" >/dev/null
    docker save --output "$cache/$name.image" "localhost/$image"
    mark_cached "$name.image" "$recipe"
done
