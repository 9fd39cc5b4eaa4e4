#!/usr/bin/env bash
# Installs the real Claude Code and the real Codex, from their makers' wheels. Tests run them only in a
# sandbox with no network, against a scripted model.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

[ "$(uname -s)" = Linux ] || give_up "The confined backend runs only on Linux."
need_venv agents --no-deps claude-agent-sdk==0.2.205 openai-codex-cli-bin==0.173.0
