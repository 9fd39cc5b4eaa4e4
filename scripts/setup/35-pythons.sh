#!/usr/bin/env bash
# Gets the Pythons that scripts are tested on: conda-forge's oldest Python 3, which errand refuses,
# the oldest that errand supports, and conda-forge's newest.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

need_conda python34 python=3.4
need_conda python36 python=3.6
need_conda python315 python=3.15
