#!/usr/bin/env bash
# Installs matplotlib twice: for this machine's Python, and for the one in the test images.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

wanted=matplotlib==3.10.7
need_venv matplotlib "$wanted"
is_cached matplotlib-for-images "$wanted" && exit
say "Installing with pip, in $cache/matplotlib-for-images: $wanted"
rm -rf "$cache/matplotlib-for-images"
machine=$(uname -m | sed s/arm64/aarch64/)
"$cache/matplotlib/bin/pip" install --quiet --no-cache-dir --disable-pip-version-check --no-compile \
    --target "$cache/matplotlib-for-images" --only-binary :all: --python-version 3.11 \
    --platform "manylinux_2_28_$machine" --platform "manylinux2014_$machine" "$wanted"
mark_cached matplotlib-for-images "$wanted"
