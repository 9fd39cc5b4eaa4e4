"""Runs `errand wrap` on a small project, and draws the terminal as docs/wrap.svg.

Usage: python3 scripts/draw_wrap.py BINARY. It needs Linux, bubblewrap and git. A shell script
stands in for the agent, so no model is called.
"""

import os
import pty
import re
import subprocess
import sys
import tempfile
import textwrap
from html import escape
from pathlib import Path

PICTURE = Path(__file__).parents[1] / "docs/wrap.svg"
COLUMNS, CELL, LINE, MARGIN = 100, 8.45, 20, 18
AGENT = """#!/bin/sh
sed -i 's/a - b/a + b/' add.py && echo 'agent: fixed add.py'
echo 'agent: reading ~/.ssh/id_ed25519'; cat ~/.ssh/id_ed25519
echo 'agent: calling pastebin.test'; getent hosts pastebin.test || echo 'no such host'
"""
# Each question gets the next of these: look at the work, and then apply it.
ANSWERS = [b"l\n", b"a\n"]


def record(binary: str, home: Path) -> str:
    project = home / "calculator"
    for name, text in (
        ("calculator/add.py", "def add(a, b):\n    return a - b\n"),
        ("calculator/agent", AGENT),
        (".ssh/id_ed25519", "a private key\n"),
    ):
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_text(text)
    (project / "agent").chmod(0o755)
    env = {
        "HOME": str(home),
        "PATH": "/usr/bin:/bin",
        "TERM": "xterm",
        "NO_COLOR": "1",
        "PAGER": "cat",
    }
    commit = (
        "git init -q && git add . && git -c user.name=a -c user.email=a@a.test commit -qm first"
    )
    subprocess.run(commit, shell=True, cwd=project, env=env, check=True)
    child, terminal = pty.fork()
    if child == 0:
        os.chdir(project)
        os.execve(binary, ["errand", "wrap", "--", "./agent"], env)
    shown, answers = b"", iter(ANSWERS)
    try:
        while piece := os.read(terminal, 4096):
            shown += piece
            if shown.endswith(b"[a/l/k/d] "):
                os.write(terminal, next(answers))
    except OSError:  # Linux reports the terminal's end as an error.
        pass
    if os.waitpid(child, 0)[1] or "a + b" not in (project / "add.py").read_text():
        sys.exit(f"The run failed:\n{shown.decode()}")
    return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]|\r", "", shown.decode()).replace(str(home), "~")


def colour(line: str) -> str:
    starts = {"$": "#ffffff", "errand:": "#79c0ff", "+": "#7ee787", "-": "#ffa198"}
    return next((it for start, it in starts.items() if line.startswith(start)), "#c9d1d9")


def draw(text: str) -> str:
    lines = [
        (colour(line), part)
        for line in text.splitlines()
        for part in textwrap.wrap(line, COLUMNS, subsequent_indent="  ") or [""]
    ]
    width, height = round(COLUMNS * CELL) + 2 * MARGIN, len(lines) * LINE + 2 * MARGIN
    rows = (
        f'<text x="{MARGIN}" y="{MARGIN + LINE * number + 14}" fill="{fill}">{escape(line)}</text>'
        for number, (fill, line) in enumerate(lines)
    )
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="Menlo, Consolas, monospace" font-size="14" xml:space="preserve">'
    )
    ground = f'<rect width="{width}" height="{height}" rx="8" fill="#0d1117"/>'
    return "\n".join([head, ground, *rows, "</svg>\n"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        session = record(os.path.abspath(sys.argv[1]), Path(scratch))
    PICTURE.write_text(draw(f"$ errand wrap -- ./agent\n{session}"))
