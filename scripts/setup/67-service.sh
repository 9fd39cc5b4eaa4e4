#!/usr/bin/env bash
# Installs E2B's SDKs, a framework that is built on them and a reverse proxy, and builds the service's
# example template as errand-test:template.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

need_venv e2b e2b==2.68.0 e2b-code-interpreter==2.11.16 smolagents==1.26.0 mcp==2.4.1 pytest==9.2.0
need_conda caddy caddy=2.11.2

example=$(cd "$(dirname "$0")/../../examples/service" && pwd)
base=$(docker image inspect --format '{{.Id}}' errand-test:debian 2>/dev/null) ||
    give_up "The service's template needs a Docker engine with errand-test:debian."
recipe="$base $(cat "$0" "$example/Dockerfile" | cksum)"
is_cached template "$recipe" && docker image inspect errand-test:template >/dev/null 2>&1 && exit

# The build has no network, so its base comes with the libraries installed.
say "Building the image errand-test:template"
context=$cache/template
rm -rf "$context"
"$cache/e2b/bin/pip" install --quiet --no-cache-dir --disable-pip-version-check --no-compile \
    --target "$context/libraries" --python-version 3.11 --only-binary :all: \
    --platform "manylinux_2_28_$(uname -m)" --platform "manylinux2014_$(uname -m)" pandas matplotlib
find "$context/libraries" -type d -name tests -prune -exec rm -rf {} +
cat >"$context/Dockerfile" <<'END'
FROM errand-test:debian
COPY libraries /usr/local/lib/python3.11/dist-packages
RUN python3 -c 'import pandas, matplotlib.pyplot' && rm /usr/lib/python3.11/EXTERNALLY-MANAGED
END
docker build --quiet --force-rm --network none --tag errand-test:template-base "$context" >/dev/null
docker build --quiet --force-rm --network none --build-arg BASE=errand-test:template-base \
    --tag errand-test:template "$example" >/dev/null
rm -rf "${context:?}"/*
mark_cached template "$recipe"
