"""`kernel.explain`: the compiler's plan, as data and as text."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path as FilePath
from typing import Any

from jtile.lowering.backends import choose_backend, home_platform
from jtile.lowering.pipeline import stages
from jtile.primitives.compat import cached_property
from jtile.primitives.errors import Line
from jtile.primitives.ir import Region
from jtile.reports import page
from jtile.reports.kernels import KernelReport, Listing, cpu_listings, glue, kernel_reports
from jtile.reports.structure import Loop, Path, Structure


class Explanation:
    """The plan for one kernel and one set of argument types. `print` it, or look at its attributes."""

    def __init__(
        self, program: Region, names: Sequence[str], name: str, backend: str, platform: str | None
    ) -> None:
        self.name = name
        self.backend, chosen = choose_backend(backend, platform or home_platform(backend))
        self.stages: dict[str, Region] = dict(stages(program, chosen.model(), name))
        *_, self.lowered = self.stages.values()
        structure = Structure(program, self.lowered, names)
        self.loops: tuple[Loop, ...] = structure.loops
        self.paths: tuple[Path, ...] = structure.paths
        self.kernels: tuple[KernelReport, ...] = tuple(kernel_reports(self.lowered, self.backend))
        self.xla_ops: tuple[str, ...] = tuple(glue(self.lowered))

    @cached_property
    def listings(self) -> dict[str, Listing]:
        """Each kernel's Pallas code and assembly, by its name."""
        return cpu_listings(self.lowered) if self.backend in ("cpu", "interpret") else {}

    def to_dict(self) -> dict[str, Any]:
        """The plan as plain data, which `json.dumps` accepts."""
        parts = {
            name: [dataclasses.asdict(x) for x in getattr(self, name)]
            for name in ("loops", "paths", "kernels")
        }
        return {"name": self.name, "backend": self.backend, **parts, "xla_ops": list(self.xla_ops)}

    def to_html(self, path: str | os.PathLike | None = None) -> str:
        """One self-contained page, also written to `path` if that is given."""
        html = page.render(self)
        if path is not None:
            FilePath(path).write_text(html, encoding="utf-8")
        return html

    def _repr_html_(self) -> str:
        return page.framed(self.to_html())

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"{plain_text(self.name)} on the {self.backend!r} back end"
        yield from _path_lines(self.paths, "")
        for loop in self.loops:
            indent = "  " * loop.depth
            yield f"{indent}{plain_text(loop.name)} at {_place(loop.line)}, {loop.trips} trips"
            yield f"{indent}  {'parallel' if loop.parallel else 'sequential'}: {loop.reason}"
            counts = ", ".join(f"{rank} ({_count(len(paths), 'path')})" for rank, paths in loop.paths.items())
            yield f"{indent}  ranks {counts}" + (
                "; whole tiles have a path of their own" if loop.tile_paths > 1 else ""
            )
        for kernel in self.kernels:
            yield f"kernel {plain_text(kernel.name)}: {kernel.summary}"
            yield "  " + " | ".join(" ".join(map(plain_text, group)) for group in kernel.groups)
            yield from (f"  note: {note}" for note in kernel.notes)
        if self.xla_ops:
            yield f"run by XLA: {' '.join(map(plain_text, self.xla_ops))}"


def _path_lines(paths: Sequence[Path], indent: str) -> Iterator[str]:
    for path in paths:
        when = f" when {' and '.join(path.conditions)}" if path.conditions else ""
        yield f"{indent}path{when}: {_count(len(path.segments), 'segment')}"
        for segment in path.segments:
            yield f"{indent}  {segment.kind}: ({', '.join(segment.inputs)}) -> ({', '.join(segment.outputs)})"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _place(line: Line | None) -> str:
    return f"{os.path.basename(line.file)}:{line.number}" if line else "an unknown line"


def plain_text(name: str) -> str:
    """A user's name, quoted if it holds line breaks or terminal controls."""
    return name if name.isprintable() else repr(name)
