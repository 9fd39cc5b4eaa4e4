#!/usr/bin/env bash
# Gets the oldest Python that the resident guest supports.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

need_conda python36 python=3.6
