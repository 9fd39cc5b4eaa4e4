#!/usr/bin/env bash
# Installs the libraries that write the tests' PDFs, office files and notebooks, and unpacks some of
# Debian's documentation: real pages and PDFs, made by many different programs.
set -euo pipefail
# shellcheck source=scripts/needs.sh
. "$(dirname "$0")/../needs.sh"

need_venv documents pytest==9.2.0 nbformat==5.11.1 openpyxl==3.1.5 python-docx==1.2.0 python-pptx==1.0.2 reportlab==5.2.0 \
    xlsxwriter==3.3.8 xlwt==1.3.0

packages="asymptote-doc bash-doc bzip2-doc debian-faq debian-policy debian-reference-ja git-doc
    libcommons-lang3-java-doc libeigen3-doc maint-guide-ru mkdocs-doc r-doc-pdf sqlite3-doc"
is_cached manuals "$packages" && exit
have apt-get || give_up "There is no apt here, so the tests on real pages and PDFs are skipped."
say "Unpacking Debian's packages, in $cache/manuals: $(xargs <<<"$packages")"
rm -rf "$cache/manuals"
mkdir "$cache/manuals"
cd "$cache/manuals"
# shellcheck disable=SC2086
apt-get download -qq -o APT::Sandbox::User=root $packages
for package in *.deb; do
    dpkg -x "$package" "${package%%_*}"
    rm "$package"
done
find . -type f -name '*.pdf.gz' -exec gunzip {} +
mark_cached manuals "$packages"
