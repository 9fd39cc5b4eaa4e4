#!/usr/bin/env bash
# Installs the MCP servers whose tools the tests call from scripts.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

have git || give_up "One of the MCP servers needs git."
need_venv mcp-servers mcp==2.4.1 mcp-server-git==2026.10.19 mcp-server-time==2026.10.19
