"""Real pages and PDFs, from the manuals that scripts/setup/85-documents.sh unpacks."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts/compare_documents.py"


def test_nothing_is_missing_from_200_pages_and_20_pdfs():
    manuals = sorted(Path(os.environ["ERRAND_TEST_CACHE"], "manuals").iterdir())
    command = [sys.executable, SCRIPT, "--pages=22", "--pdf-bytes=1500000", *manuals]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    pages, _, pdfs, *_ = run.stdout.splitlines()[-1].split()
    assert int(pages) >= 200
    assert int(pdfs) >= 20
