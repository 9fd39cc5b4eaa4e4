#!/usr/bin/env bash
# Installs the official MCP SDK for Python, which is the client in a test of `errand mcp`.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

need_venv mcp-client mcp==2.4.1
