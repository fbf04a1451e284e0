"""The comparison as an SVG picture: a panel per table, a line per operation."""

import itertools
import math
from html import escape

from samples import OPERATIONS, SIZES, Row, size_name

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000"]
WIDTH, HEIGHT = 420, 270
LEFT, RIGHT, TOP, BOTTOM = 55, 385, 30, 235
HEADER = 60


def text(
    x: float, y: float, words: str, anchor: str = "middle", bold: bool = False
) -> str:
    weight = ' font-weight="bold"' * bold
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"{weight}>{escape(words)}</text>'


def colour(op: str) -> str:
    return COLOURS[list(OPERATIONS).index(op)]


def panel(title: str, rows: list[Row], low: int, high: int) -> list[str]:
    """Both axes are logarithmic. `low` and `high` are the powers of two that bound the speed-up."""
    first, last = (math.log2(pick(SIZES.values())) for pick in (min, max))

    def x(size: int) -> float:
        return LEFT + (RIGHT - LEFT) * (math.log2(size) - first) / (last - first)

    def y(speed_up: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (math.log2(speed_up) - low) / (high - low)

    parts = [text((LEFT + RIGHT) / 2, TOP - 12, title, bold=True)]
    for tick in (2.0**power for power in range(low, high + 1)):
        stroke = "#333" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{LEFT} {y(tick):.1f}H{RIGHT}" stroke="{stroke}"/>')
        parts.append(text(LEFT - 10, y(tick) + 4, f"{tick:.3g}x", "end"))
    parts += [text(x(size), BOTTOM + 18, size_name(size)) for size in SIZES.values()]
    for row in rows:
        ink = colour(row.case.op)
        points = [
            (round(x(cell.size), 1), round(y(cell.speed_up), 1)) for cell in row.cells
        ]
        line = " ".join(f"{px},{py}" for px, py in points)
        parts.append(
            f'<polyline points="{line}" fill="none" stroke="{ink}" stroke-width="2"/>'
        )
        parts += [
            f'<circle cx="{px}" cy="{py}" r="3" fill="{ink}"/>' for px, py in points
        ]
    return parts


def svg(rows: list[Row]) -> str:
    powers = [math.log2(cell.speed_up) for row in rows for cell in row.cells]
    low, high = math.floor(min([-1, *powers])), math.ceil(max([1, *powers]))
    groups = [
        (f"{ranks} ranks, {'refilled' if refill else 'unchanged'} input", list(group))
        for (refill, ranks), group in itertools.groupby(
            rows, lambda r: (r.case.refill, r.case.ranks)
        )
    ]
    width, height = 2 * WIDTH, HEADER + HEIGHT * math.ceil(len(groups) / 2)
    parts = [
        (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">'
        ),
        f'<rect width="{width}" height="{height}" fill="white"/>',
        text(
            WIDTH,
            22,
            "Speed-up of the mock over the fastest MPI (higher is better)",
            bold=True,
        ),
    ]
    for index, op in enumerate(dict.fromkeys(row.case.op for row in rows)):
        left = LEFT + 112 * index
        parts.append(f'<circle cx="{left}" cy="42" r="5" fill="{colour(op)}"/>')
        parts.append(text(left + 10, 46, op, "start"))
    for index, (title, group) in enumerate(groups):
        place = f"{WIDTH * (index % 2)} {HEADER + HEIGHT * (index // 2)}"
        parts += [
            f'<g transform="translate({place})">',
            *panel(title, group, low, high),
            "</g>",
        ]
    return "\n".join([*parts, "</svg>"]) + "\n"
