"""The medians of errand and its rivals as an SVG chart, with a line for each comparison."""

import math
from html import escape

from measure import Row, figure

# Each line's label, and how to find its row: the start of the workload, the backend, and the rival.
LINES = [
    ("A command, on Docker", "`terminal`, `echo`", "docker", "Codex"),
    ("A command, on Docker", "`terminal`, `echo`", "docker", "SWE-ReX"),
    ("A command, confined", "`terminal`, `echo`", "confined", "sandlock"),
    ("Reading 200 lines, on Docker", "`read_file`, 200", "docker", "Codex"),
    ("A script with 20 reads, on Docker", "a script with 20", "docker", "Hermes"),
    ("A new container", "start to first", "docker", "Codex"),
    ("A new confined sandbox", "`errand exec`", "confined", "bubblewrap"),
    ("A new sandbox of an image", "from no process", "confined_image", "`docker run`"),
    ("200 sandboxes of an image", "200 sandboxes", "confined_image", "Docker"),
    ("16 forks", "16 forks", "confined_image", "`docker commit`"),
    ("A checkpoint of 20,000 files", "`create`", "local", "git"),
    ("A checkpoint of 20,000 files", "`create`", "docker", "nono"),
    ("A copy of a project", "`wrap -- true`", "confined", "`git worktree add`"),
    ("Uploading 1 GB", "1 GB, up", "docker", "`docker cp`"),
]
LEFT, WIDTH, TOP, STEP = 250, 860, 60, 30
# The axis runs over these powers of ten, in milliseconds. Its ends leave room for the figures.
LOWEST, HIGHEST = -1.3, 5.6
TICKS = {0: "1 ms", 1: "10 ms", 2: "100 ms", 3: "1 s", 4: "10 s"}
OURS, THEIRS, INK, FAINT = "#0b6bcb", "#c2570c", "#1f2328", "#d8dde3"


def text(x: float, y: float, words: str, anchor: str, colour: str = INK, size: int = 12) -> str:
    style = f'text-anchor="{anchor}" fill="{colour}" font-size="{size}"'
    return f'<text x="{x:.1f}" y="{y + 4:.1f}" {style}>{escape(words.replace("`", ""))}</text>'


def line(x1: float, y1: float, x2: float, y2: float, width: int) -> str:
    ends = f'x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"'
    return f'<line {ends} stroke="{FAINT}" stroke-width="{width}"/>'


def dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="5" fill="{colour}"/>'


def place(power: float) -> float:
    return LEFT + (WIDTH - LEFT) * (power - LOWEST) / (HIGHEST - LOWEST)


def comparison(y: int, rows: list[Row], label: str, start: str, backend: str, rival: str) -> str:
    ours, theirs = next(
        (row.ours.median, row.other.median)
        for row in rows
        if row.workload.startswith(start) and row.backend == backend
        if row.other and row.other.name.startswith(rival)
    )
    ends = sorted([(ours, "errand", OURS), (theirs, rival, THEIRS)])
    low, high = (place(math.log10(median)) for median, _, _ in ends)
    parts = [text(16, y, label, "start"), line(low, y, high, y, 3)]
    for (median, name, colour), x, gap, anchor in zip(
        ends, (low, high), (-9, 9), ("end", "start"), strict=True
    ):
        parts += [dot(x, y, colour), text(x + gap, y, f"{name} {figure(median)}", anchor, colour)]
    return "\n".join(parts)


def draw(rows: list[Row]) -> str:
    """`rows` are those of a whole run."""
    bottom = TOP + STEP * (len(LINES) - 0.5)
    title = "Median time in ms, on a logarithmic scale. Further left is faster."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 35:.0f}" '
        f'width="{WIDTH}" font-family="sans-serif" role="img">',
        f"<title>errand beside its rivals. {title}</title>",
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(16, 20, title, "start", size=14),
        line(LEFT, bottom, WIDTH - 16, bottom, 1),
    ]
    for power, label in TICKS.items():
        parts.append(line(place(power), bottom, place(power), bottom + 5, 1))
        parts.append(text(place(power), bottom + 14, label, "middle", size=11))
    parts += [comparison(TOP + STEP * n, rows, *wanted) for n, wanted in enumerate(LINES)]
    return "\n".join([*parts, "</svg>\n"])
