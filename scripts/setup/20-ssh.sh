#!/usr/bin/env bash
# OpenSSH's client tools make the keys, certificates and agents that the SSH driver is tested with.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

have ssh-agent || need_apt openssh-client
