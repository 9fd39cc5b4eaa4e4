"""The medians of errand and Hermes Agent as an SVG chart: a panel for each backend."""

import math
from html import escape

from measure import Row, figure

LABELS, PANEL, GAP, TOP, STEP = 190, 230, 30, 84, 32
# The axis runs over these powers of ten, in milliseconds. Its ends leave room for the figures.
LOWEST, HIGHEST = -1.8, 5.7
TICKS = {-1: "0.1 ms", 1: "10 ms", 3: "1 s", 5: "100 s"}
OURS, THEIRS, INK, FAINT = "#0b6bcb", "#c2570c", "#1f2328", "#d8dde3"


def text(x: float, y: float, words: str, anchor: str, colour: str = INK, size: int = 12) -> str:
    style = f'text-anchor="{anchor}" fill="{colour}" font-size="{size}"'
    return f'<text x="{x:.1f}" y="{y + 4:.1f}" {style}>{escape(words.replace("`", ""))}</text>'


def line(x1: float, y1: float, x2: float, y2: float, width: int) -> str:
    ends = f'x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"'
    return f'<line {ends} stroke="{FAINT}" stroke-width="{width}"/>'


def dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="5" fill="{colour}"/>'


def panel(left: int, backend: str, rows: list[Row]) -> list[str]:
    def place(power: float) -> float:
        return left + PANEL * (power - LOWEST) / (HIGHEST - LOWEST)

    bottom = TOP + STEP * (len(rows) - 0.5)
    parts = [text(left + PANEL / 2, TOP - 32, backend, "middle", size=14)]
    for power, label in TICKS.items():
        parts.append(line(place(power), bottom, place(power), bottom + 5, 1))
        parts.append(text(place(power), bottom + 14, label, "middle", size=11))
    parts.append(line(left, bottom, left + PANEL, bottom, 1))
    for number, row in enumerate(rows):
        assert row.other
        y = TOP + STEP * number
        ours, theirs = (place(math.log10(series.median)) for series in (row.ours, row.other))
        parts += [line(ours, y, theirs, y, 3), dot(ours, y, OURS), dot(theirs, y, THEIRS)]
        parts.append(text(ours - 9, y, figure(row.ours.median), "end", OURS, 11))
        parts.append(text(theirs + 9, y, figure(row.other.median), "start", THEIRS, 11))
    return parts


def draw(rows: list[Row]) -> str:
    """`rows` are times, with the same workloads on each backend."""
    backends = list(dict.fromkeys(row.backend for row in rows))
    workloads = list(dict.fromkeys(row.workload for row in rows))
    width, height = LABELS + (PANEL + GAP) * len(backends), TOP + STEP * len(workloads) + 20
    title = "Median time in ms, on a logarithmic scale"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" role="img">',
        f"<title>errand beside Hermes Agent. {title}</title>",
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        text(16, 20, title, "start", size=14),
        dot(width - 230, 20, OURS) + text(width - 220, 20, "errand", "start", OURS),
        dot(width - 150, 20, THEIRS) + text(width - 140, 20, "Hermes Agent", "start", THEIRS),
    ]
    for number, workload in enumerate(workloads):
        parts.append(text(16, TOP + STEP * number, workload, "start"))
    for number, backend in enumerate(backends):
        own = [row for row in rows if row.backend == backend]
        parts += panel(LABELS + (PANEL + GAP) * number, backend, own)
    return "\n".join([*parts, "</svg>\n"])
