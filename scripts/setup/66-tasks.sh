#!/usr/bin/env bash
# Installs Compose, and the frameworks whose tasks are run both through errand and without it. Harbor
# needs a newer Python than the other tests do.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

need_conda compose docker-compose=5.5.1
# The frameworks run `docker compose`, which the docker command looks for in its config directory.
mkdir -p "$cache/compose/config/cli-plugins"
ln -sf "$(find "$cache/compose" -type f -name docker-compose -size +1M | head -n 1)" "$cache/compose/config/cli-plugins/"

need_conda python312 python=3.12
PATH=$cache/python312/bin:$PATH need_venv tasks harbor==0.26.0 openai-agents==0.30.0 pytest==9.2.0
