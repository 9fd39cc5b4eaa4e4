#!/usr/bin/env bash
# Installs pytest, and writes the wheel's metadata, by which frameworks find the package in python/.
set -euo pipefail
cd "$(dirname "$0")/../.."
# shellcheck source=scripts/needs.sh
. scripts/needs.sh

python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' || give_up "The package's tests need Python 3.11."
need_venv pytest pytest==9.2.0 maturin==1.17.1 pydantic==2.14.4
recipe=$(cat pyproject.toml Cargo.toml | cksum)
is_cached package-metadata "$recipe" && exit
rm -rf "$cache/package-metadata"
"$cache/pytest/bin/maturin" pep517 write-dist-info --metadata-directory "$cache/package-metadata" >/dev/null 2>&1
mark_cached package-metadata "$recipe"
