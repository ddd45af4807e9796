"""An explanation as one HTML page. It has no scripts and loads nothing, and all text in it is escaped."""

from __future__ import annotations

import html
import inspect
import linecache
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from jtile.primitives.errors import Line

if TYPE_CHECKING:
    from jtile.reports.explanation import Explanation
    from jtile.reports.kernels import KernelReport
    from jtile.reports.structure import Path

_STYLE = """
:root { color-scheme: light dark; --rule: #8884; --cube: #f5a62355; --vector: #4a90d955; --mixed: #50b87855 }
body { font: 15px/1.45 system-ui, sans-serif; margin: 1.5rem auto; padding: 0 1rem; max-width: 90rem }
h1, td, summary { overflow-wrap: anywhere }
h2 { border-bottom: 1px solid var(--rule); margin-top: 2rem }
pre, code, svg { font: 12.5px/1.4 ui-monospace, monospace }
pre { background: #8881; padding: .7rem; margin: 0; overflow: auto; max-height: 36rem }
table { border-collapse: collapse; width: 100%; margin-top: 1rem }
th, td { text-align: left; vertical-align: top; padding: .3rem .6rem; border-bottom: 1px solid var(--rule) }
ul { margin: 0; padding-left: 1.2rem }
summary { cursor: pointer; padding: .2rem 0 }
.beside { display: grid; grid-template-columns: minmax(0, 2fr) minmax(0, 3fr); gap: 1rem; align-items: start }
@media (max-width: 50rem) { .beside { grid-template-columns: minmax(0, 1fr) } }
.stages { display: flex; flex-wrap: wrap; gap: .3rem }
.stages input { position: absolute; opacity: 0 }
.stages label { padding: .1rem .6rem; border: 1px solid var(--rule); border-radius: .3rem; cursor: pointer }
.stages pre { display: none; order: 1; width: 100% }
.stages input:checked + label { background: var(--vector) }
.stages input:focus-visible + label { outline: 2px solid }
.stages input:checked + label + pre { display: block }
.graph { overflow-x: auto }
svg text { fill: currentColor; text-anchor: middle }
svg path { fill: none; stroke: currentColor; opacity: .5 }
.cube { fill: var(--cube) } .vector { fill: var(--vector) } .mixed { fill: var(--mixed) }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_NODE_WIDTH, _NODE_HEIGHT, _GAP, _LABEL = 210, 64, 40, 26


class _Html(str):
    """Markup. Any other string is text, and is escaped."""


def _tag(tag: str, /, *children: Any, **attributes: Any) -> _Html:
    pairs = "".join(f' {key.rstrip("_")}="{html.escape(str(value))}"' for key, value in attributes.items())
    inner = "".join(child if isinstance(child, _Html) else html.escape(str(child)) for child in children)
    return _Html(f"<{tag}{pairs}>" if tag in ("input", "meta") else f"<{tag}{pairs}>{inner}</{tag}>")


def framed(page: str) -> str:
    """`page` for a notebook, in a frame so that neither's styles reach the other."""
    return _tag("iframe", srcdoc=page, sandbox="", style="width: 100%; height: 48rem; border: 0")


def render(plan: Explanation) -> str:
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", name="viewport", content="width=device-width"),
        _tag("meta", **{"http-equiv": "Content-Security-Policy", "content": _POLICY}),
        _tag("title", plan.name),
        _tag("style", _Html(_STYLE)),
    )
    lines = {eqn.line for eqn in plan.stages["trace"].walk() if eqn.line}
    body = _tag(
        "body",
        _tag("h1", plan.name),
        _tag("p", f"Back end: {plan.backend}. Run by XLA: {', '.join(plan.xla_ops) or 'nothing'}."),
        _tag("h2", "Source and passes"),
        _tag("div", _tag("pre", _source(lines), id="source"), _stages(plan), class_="beside"),
        _tag("h2", "Kernels"),
        _tag("div", _graph(plan.kernels), class_="graph"),
        *(_kernel(kernel, plan) for kernel in plan.kernels),
        _tag("h2", "Loops and paths"),
        _paths(plan.paths),
        _loops(plan) if plan.loops else "",
    )
    return "<!doctype html>" + _tag("html", head, body, lang="en")


def _source(lines: Iterable[Line]) -> str:
    """The top-level statements, such as functions, that hold `lines`."""
    blocks: dict[tuple[str, int], list[str]] = {}
    for file, number in sorted(lines):
        text = linecache.getlines(file)
        starts = (start for start in range(min(number, len(text)) - 1, -1, -1) if text[start][:1].isalpha())
        if (start := next(starts, None)) is not None and (file, start) not in blocks:
            blocks[file, start] = (
                inspect.getblock(text[start:])
                if text[start].startswith(("def", "class"))
                else text[start:number]
            )
    numbered = (
        "".join(f"{start + 1 + n:4}  {row}" for n, row in enumerate(rows))
        for (_, start), rows in blocks.items()
    )
    return "\n".join(numbered) or "The source is not available."


def _stages(plan: Explanation) -> _Html:
    def tab(place: int, title: str) -> Iterator[_Html]:
        yield _tag(
            "input", type="radio", name="stage", id=f"stage{place}", **({} if place else {"checked": ""})
        )
        yield _tag("label", title, for_=f"stage{place}")
        yield _tag("pre", plan.stages[title])

    return _tag("div", *(part for stage in enumerate(plan.stages) for part in tab(*stage)), class_="stages")


def _graph(kernels: Sequence[KernelReport]) -> _Html:
    """Kernels from left to right, each one column after the last that it needs."""
    cells: dict[str, tuple[int, int]] = {}
    for kernel in kernels:
        column = 1 + max((cells[name][0] for name in kernel.after), default=-1)
        cells[kernel.name] = (column, sum(other == column for other, _ in cells.values()))
    corners = {
        name: (x * (_NODE_WIDTH + _GAP), y * (_NODE_HEIGHT + _GAP // 2)) for name, (x, y) in cells.items()
    }
    shapes = []
    for kernel in kernels:
        x, y = corners[kernel.name]
        for from_x, from_y in map(corners.__getitem__, kernel.after):
            start, middle = from_y + _NODE_HEIGHT // 2, y + _NODE_HEIGHT // 2
            bend = x - _GAP // 2
            curve = f"M{from_x + _NODE_WIDTH} {start}C{bend} {start} {bend} {middle} {x} {middle}"
            shapes.append(_tag("path", d=f"{curve}m-6 -4l6 4l-6 4"))
        rows = [
            kernel.name,
            f"{kernel.unit}, {kernel.backend}",
            " ".join(op for group in kernel.groups for op in group),
        ]
        labels = (
            _tag("text", _clipped(row), x=x + _NODE_WIDTH // 2, y=y + 19 + 17 * n)
            for n, row in enumerate(rows)
        )
        box = _tag("rect", x=x, y=y, width=_NODE_WIDTH, height=_NODE_HEIGHT, rx=6, class_=kernel.unit)
        shapes.append(_tag("g", _tag("title", "\n".join(rows)), box, *labels))
    width, height = (max((corner[axis] for corner in corners.values()), default=0) for axis in (0, 1))
    return _tag("svg", *shapes, width=width + _NODE_WIDTH, height=height + _NODE_HEIGHT + 10)


def _clipped(text: str) -> str:
    return text if len(text) <= _LABEL else text[: _LABEL - 1] + "…"


def _kernel(kernel: KernelReport, plan: Explanation) -> _Html:
    listing = [_tag("pre", code) for code in plan.listings.get(kernel.name, ())]
    notes = (_tag("p", note) for note in kernel.notes)
    return _tag(
        "details",
        _tag("summary", f"{kernel.name}: {kernel.summary}"),
        *notes,
        _tag("div", *listing, class_="beside"),
    )


def _paths(paths: Sequence[Path]) -> _Html:
    def item(path: Path) -> _Html:
        segments = (
            _tag(
                "li",
                f"{' '.join(one.ops)}: ",
                _tag("code", f"{', '.join(one.inputs)} → {', '.join(one.outputs)}"),
            )
            for one in path.segments
        )
        return _tag("li", " and ".join(path.conditions) or "always", _tag("ul", *segments))

    return _tag("ul", *map(item, paths))


def _loops(plan: Explanation) -> _Html:
    rows = [
        _tag("tr", *(_tag("th", title) for title in ("Loop", "Line", "Trips", "Runs", "Ranks and paths")))
    ]
    for loop in plan.loops:
        ranks = (
            _tag("details", _tag("summary", f"rank {rank}: {len(paths)} path(s)"), _paths(paths))
            for rank, paths in loop.paths.items()
        )
        cells = [
            _tag("td", loop.name, style=f"padding-left: {0.6 + loop.depth}rem"),
            _tag("td", loop.line.number if loop.line else ""),
            _tag("td", _tag("code", loop.trips)),
            _tag("td", _tag("b", "parallel" if loop.parallel else "sequential"), f": {loop.reason}"),
            _tag("td", *ranks, "and a path for whole tiles" if loop.tile_paths > 1 else ""),
        ]
        rows.append(_tag("tr", *cells))
    return _tag("table", *rows)
