#!/usr/bin/env bash
# Gets the shells that login files and the shell's state are tested on: conda-forge's oldest bash,
# unless ERRAND_TEST_BASH names another, and zsh.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

[ -n "${ERRAND_TEST_BASH:-}" ] || need_conda old-bash bash=4.4.18
have zsh || need_conda zsh zsh=5.9
