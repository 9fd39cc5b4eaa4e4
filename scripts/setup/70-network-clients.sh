#!/usr/bin/env bash
# Gets the real clients and servers that a sandbox's network is compared on. Java, Maven and ssh
# are system packages.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

[ "$(uname -s)" = Linux ] || give_up "The network's clients are compared only on Linux."
need_conda network-clients nodejs=26 yarn=4.13.0 go-nocgo=1.26 grpcurl=1.9.3 uv=0.12 \
    python=3.12 pip aiohttp urllib3 grpcio
