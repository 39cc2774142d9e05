"""Draws a release's SVG chart of quality against size. It has its own background, so it is legible on any page."""

import math
from xml.sax.saxutils import escape

from portkit.errors import format_size
from portkit.releases.plan import label
from portkit.releases.record import Release

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 640, 360, 70, 620, 44, 310
FLOOR = 1e-9  # a lossless file may have a loss of 0, which a log scale can't show
LEGEND = "from the source. Lower is better."
DARK = (
    "@media (prefers-color-scheme: dark) { rect { fill: #0d1117 } text { fill: #e6edf3 } line { stroke: #30363d } "
    "circle { fill: #58a6ff } }"
)


def _text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line x1="{x1:.0f}" y1="{y1:.0f}" x2="{x2:.0f}" y2="{y2:.0f}" stroke="#d0d7de"/>'


def chart(release: Release) -> str | None:
    points = [(each.size, math.log10(max(each.loss, FLOOR)), each) for each in release.files if each.loss is not None]
    if not points:
        return None
    sizes, losses = [point[0] for point in points], [point[1] for point in points]
    margin = max(max(sizes) - min(sizes), max(sizes) / 5) / 6
    first, last, low, high = (
        max(0, min(sizes) - margin),
        max(sizes) + margin,
        math.floor(min(losses)),
        math.floor(max(losses)) + 1,
    )

    def to_x(value: float) -> float:
        return LEFT + (value - first) / (last - first) * (RIGHT - LEFT)

    def to_y(value: float) -> float:
        return BOTTOM - (value - low) / (high - low) * (BOTTOM - TOP)

    parts = [_text(16, 24, f"{release.name}: {points[0][2].measure} {LEGEND}", "start")]
    for power in range(low, high + 1):
        parts += [_line(LEFT, y := to_y(power), RIGHT, y), _text(LEFT - 8, y + 4, f"{10.0**power:g}", "end")]
    magnitude = 10 ** math.floor(math.log10((last - first) / 6))
    step = next(magnitude * each for each in (1, 2, 5, 10) if (last - first) / (magnitude * each) <= 6)
    for tick in range(math.ceil(first / step) * step, int(last) + 1, step):
        parts += [
            _line(x := to_x(tick), TOP, x, BOTTOM),
            _text(x, BOTTOM + 18, format_size(tick).replace(".0 ", " ")),
        ]
    parts.append(_text((LEFT + RIGHT) / 2, HEIGHT - 12, "File size"))
    placed: list[tuple[float, float]] = []
    for x, y, each in sorted(((to_x(a), to_y(b), each) for a, b, each in points), key=lambda point: point[1]):
        parts.append(f'<circle cx="{x:.0f}" cy="{y:.0f}" r="4" fill="#0969da"/>')
        y = max([y + 4, *(other + 13 for at, other in placed if abs(at - x) < 70)])  # below any label that is near
        placed.append((x, y))
        parts.append(_text(x + 8, y, label(each.type), "start"))
    frame = f'viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" height="{HEIGHT}" font-family="sans-serif" font-size="12"'
    canvas = [f"<style>{DARK}</style>", f'<rect width="{WIDTH}" height="{HEIGHT}" rx="6" fill="#ffffff"/>']
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame} fill="#1f2328">', *canvas, *parts, "</svg>\n"])
