#!/usr/bin/env bash
# Installs the agent frameworks that the Python package has adapters for, with their own test suites.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

need_venv frameworks inspect-ai==0.3.298 deepagents==0.6.12 langchain-tests==1.1.9 \
    pydantic-ai-slim==2.82.0 mini-swe-agent==2.4.6 pytest==9.2.0
need_venv hermes hermes-agent==0.19.0
