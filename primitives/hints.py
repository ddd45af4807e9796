"""Tiling and fusion hints. They travel on equations and never change a result."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from jtile.primitives.errors import ArgumentError
from jtile.primitives.signatures import naming_arguments


@dataclasses.dataclass(frozen=True)
class Hints:
    vec: tuple[int, ...] | None = None
    cube: tuple[tuple[int, int], ...] | None = None  # (inner, outer) for each of m, k and n
    split_k: int | None = None
    buffers: int | None = None
    reuse: int | None = None
    stage_bytes: int | None = None
    auto_merge: bool | None = None
    fuse: str | None = None  # names the enclosing `fuse` scope


_current: ContextVar[Hints] = ContextVar("hints", default=Hints())  # noqa: B039


def current_hints() -> Hints:
    return _current.get()


@contextlib.contextmanager
def using_hints(hints: Hints) -> Iterator[None]:
    token = _current.set(hints)
    try:
        yield
    finally:
        _current.reset(token)


def _positive(option: str, size: Any) -> int:
    if not isinstance(size, numbers.Integral) or isinstance(size, bool) or int(size) < 1:
        raise ArgumentError(f"tiles: {option} takes positive Python ints, but got {size!r}")
    return int(size)


def _two_levels(entry: Any) -> tuple[int, int]:
    pair = tuple(entry) if isinstance(entry, Sequence) else (entry, entry)
    sizes = [_positive("cube", size) for size in pair]
    if len(sizes) != 2 or sizes[1] % sizes[0]:
        raise ArgumentError(
            f"tiles: a cube entry is a size, or (inner, outer) where inner divides outer, but got {entry!r}"
        )
    return sizes[0], sizes[1]


@naming_arguments
def tiles(
    vec: int | Sequence[int] | None = None,
    cube: Sequence[int | tuple[int, int]] | None = None,
    *,
    split_k: int | None = None,
    buffers: int | None = None,
    reuse: int | None = None,
    stage_bytes: int | None = None,
    auto_merge: bool | None = None,
) -> contextlib.AbstractContextManager[None]:
    """Sets tile sizes for the ops inside: `vec` for the trailing axes, `cube` for a matmul's m, k and n."""
    counts = {"split_k": split_k, "buffers": buffers, "reuse": reuse, "stage_bytes": stage_bytes}
    return using_hints(dataclasses.replace(current_hints(), **checked_hints(vec, cube, auto_merge, **counts)))


def checked_hints(vec: Any = None, cube: Any = None, auto_merge: Any = None, **counts: Any) -> dict[str, Any]:
    """The options of `tiles` that are given, as `Hints` holds them."""
    if unknown := counts.keys() - {"split_k", "buffers", "reuse", "stage_bytes"}:
        raise ArgumentError(f"tiles has no option {min(unknown)!r}")
    given: dict[str, Any] = {name: _positive(name, n) for name, n in counts.items() if n is not None}
    if vec is not None:
        given["vec"] = tuple(_positive("vec", size) for size in (vec if isinstance(vec, Sequence) else [vec]))
    if cube is not None:
        if not isinstance(cube, Sequence) or len(cube) != 3:
            raise ArgumentError(f"tiles: cube takes three sizes (m, k, n), but got {cube!r}")
        given["cube"] = tuple(map(_two_levels, cube))
    if auto_merge is not None:
        given["auto_merge"] = bool(auto_merge)
    return given
