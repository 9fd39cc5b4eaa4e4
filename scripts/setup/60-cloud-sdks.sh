#!/usr/bin/env bash
# Installs Daytona's and Modal's SDKs, on which the stand-ins for the two services are built.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    give_up "The Daytona and Modal tests need Python 3.11 or later."
need_venv cloud-sdks daytona==2.17.0 modal==1.7.1 aiohttp==3.14.5 grpclib==0.4.9
