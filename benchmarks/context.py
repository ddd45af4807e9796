"""The time of NSA and of dense attention against the length of the context, as an SVG plot."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Call, take_turns
from benchmarks.rows.attention import decode_arguments
from jtile import nn, nsa

CONTEXTS = [2048 << n for n in range(6)]
STEPS = {"Decoding a token in 8 sequences": (8, 1), "Prefilling the last 256 tokens of one": (1, 256)}
COLOURS = {"dense": "#c2410c", "NSA": "#1d4ed8"}
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 420, 300, 64, 350, 44, 250  # of a panel, and of its axes

Times = list[dict[str, float]]  # seconds, for each context


def measure(batch: int, tokens: int) -> Iterator[dict[str, float]]:
    for context in CONTEXTS:
        arguments = decode_arguments(batch, context, tokens)
        q, _, cache, _, _, lengths = arguments
        times = take_turns(
            {"dense": Call(nn.paged_attention, q, cache, lengths), "NSA": Call(nsa.decode, *arguments)}
        )
        print(
            f"{context:8}",
            *(f"{name} {1e3 * seconds:8.2f} ms" for name, seconds in times.items()),
            flush=True,
        )
        yield times


def panel(title: str, times: Times) -> Iterator[str]:
    """Both axes are logarithmic."""
    logs = [math.log10(1e3 * seconds) for row in times for seconds in row.values()]
    low, high = math.floor(min(logs)), math.floor(max(logs)) + 1
    xs = [LEFT + (RIGHT - LEFT) * n / (len(CONTEXTS) - 1) for n in range(len(CONTEXTS))]

    def height(milliseconds: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (math.log10(milliseconds) - low) / (high - low), 1)

    yield f'<text x="{LEFT}" y="24" font-weight="bold">{title}</text>'
    for tick in (10.0**power for power in range(low, high + 1)):
        yield f'<path d="M{LEFT} {height(tick)}H{RIGHT}" stroke="#ddd"/>'
        yield f'<text x="{LEFT - 8}" y="{height(tick) + 4}" text-anchor="end">{tick:g} ms</text>'
    for x, context in zip(xs, CONTEXTS):
        yield f'<text x="{x:g}" y="{BOTTOM + 18}" text-anchor="middle">{context // 1024}k</text>'
    yield f'<text x="{(LEFT + RIGHT) / 2:g}" y="{BOTTOM + 38}" text-anchor="middle">tokens of context</text>'
    for name, colour in COLOURS.items():
        ys = [height(1e3 * row[name]) for row in times]
        points = " ".join(f"{x:g},{y:g}" for x, y in zip(xs, ys))
        yield f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
        yield from (f'<circle cx="{x:g}" cy="{y:g}" r="3" fill="{colour}"/>' for x, y in zip(xs, ys))
        for label, y in ((name, ys[-1] - 2), (f"{1e3 * times[-1][name]:.3g} ms", ys[-1] + 12)):
            yield f'<text x="{RIGHT + 8}" y="{y:g}" fill="{colour}">{label}</text>'


def svg(panels: dict[str, Times]) -> str:
    size = f'width="{WIDTH * len(panels)}" height="{HEIGHT}"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">']
    lines.append(f'<rect {size} fill="white"/>')
    for n, (title, times) in enumerate(panels.items()):
        lines += [f'<g transform="translate({n * WIDTH})">', *panel(title, times), "</g>"]
    return "\n".join([*lines, "</svg>\n"])


def plot(path: Path) -> None:
    panels = {}
    for title, sizes in STEPS.items():
        print(title, flush=True)
        panels[title] = list(measure(*sizes))
    path.write_text(svg(panels))
