#!/usr/bin/env bash
# Installs searx, the ancestor of SearXNG, for the tests of web_search. They start it themselves.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

have searx-run || need_apt searx
