#!/usr/bin/env bash
# The servers that the Docker driver is tested against besides Docker: a registry, a TLS front for
# the engine, and Podman.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

have docker-registry || need_apt docker-registry
have socat || need_apt socat
have openssl || need_apt openssl
# The tests use runc, since crun refuses hosts that mix both versions of cgroups.
have runc || need_apt runc
have podman || need_apt podman catatonit
