#!/usr/bin/env bash
# Gets the toolchains and hook managers whose everyday work is compared inside and outside the
# confined sandbox. Node, Go and uv come with the network's clients.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

[ "$(uname -s)" = Linux ] || give_up "The confined backend runs only on Linux."
need_conda toolchains git-lfs=3.7 pre-commit=4.7 lefthook=2.1 pnpm=10 bun=1.3 deno=2.8 fnm=1.38 \
    mise=2026.4 pipx=1.10 poetry=2.5 ruby=4.0
