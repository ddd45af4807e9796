"""Which operands of a matmul the copy engine (TMA) may fetch.

TMA moves whole groups of 8 rows by 64 columns, and on hardware it faults or misreads at any other start,
which no check without a GPU would notice. So it is used only where the offsets' divisors prove the start.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jtile.lowering.gpu.indices import strides
from jtile.primitives.ir import Eqn, Region, Var
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int
from jtile.primitives.types import Shape

GROUP = (8, 64)
_MAX_SIDE = 2**30  # coordinates are 32 bits wide


class Window(NamedTuple):
    """A tensor that is part of a kernel's input, which is taken to have `shape`."""

    array: Var
    shape: Shape
    offsets: tuple[Int, ...]  # for each axis of the input
    axes: tuple[int | None, ...]  # for each axis of the tensor, the input's; `None` for a new unit axis


class Matrix(NamedTuple):
    """An operand within its input, seen as a matrix of `shape`."""

    array: Var
    shape: tuple[int, int]
    transposed: bool  # whether the operand's rows lie along the input's last axis
    start: tuple[Int, Int]
    steps: tuple[tuple[int, int], ...]  # how each batch axis of the operand moves the start

    @property
    def is_aligned(self) -> bool:
        moves = (self.shape, tuple(map(al.divisor, self.start)), *self.steps)
        fits = max(self.shape) < _MAX_SIDE
        return fits and all(part % unit == 0 for move in moves for part, unit in zip(move, GROUP))


def _whole(array: Var, shape: Shape) -> Window:
    return Window(array, shape, (0,) * len(shape), tuple(range(len(shape))))


def _moved(eqn: Eqn, window: Window) -> Window | None:
    before, after, params = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape, eqn.params
    if eqn.primitive.name == "view":
        shifts = dict(zip(window.axes, params["offsets"]))
        offsets = (al.add(offset, shifts.get(axis, 0)) for axis, offset in enumerate(window.offsets))
        return window._replace(offsets=tuple(offsets))
    if eqn.primitive.name == "transpose":
        return window._replace(
            axes=tuple(None if axis is None else window.axes[axis] for axis in params["axes"])
        )
    if window == _whole(window.array, before):
        return _whole(window.array, after)
    if [size for size in before if size != 1] != [size for size in after if size != 1]:
        return None
    wide = (axis for axis, size in zip(window.axes, before) if size != 1)
    return window._replace(axes=tuple(None if size == 1 else next(wide) for size in after))


def find_windows(body: Region) -> dict[Var, Window]:
    """The tensors of a kernel that are windows of the arrays that it only reads."""
    windows = {var: _whole(var, var.aval.shape) for var in body.uses.vars if math.prod(var.aval.shape)}
    for eqn in body.walk():
        moves = eqn.primitive.name in ("view", "transpose", "reshape") and eqn.invars[0] in windows
        if moves and (window := _moved(eqn, windows[eqn.invars[0]])):
            windows[eqn.outvars[0]] = window
    return windows


def as_matrix(windows: Mapping[Var, Window], operand: Var, rows: Sequence[int]) -> Matrix | None:
    """`operand` as a matrix whose rows are its axes `rows` together, if one of its sides is contiguous."""
    if (window := windows.get(operand)) is None:
        return None
    shape = operand.aval.shape
    sides = [[axis for axis in rows if shape[axis] != 1] or [rows[-1]], [len(shape) - 1]]
    if any(window.axes[axis] is None for side in sides for axis in side):
        return None
    steps = strides(window.shape)
    tall, wide = ([window.axes[axis] or 0 for axis in side] for side in sides)
    if transposed := tall[-1] > wide[-1]:
        tall, wide = wide, tall
    for side, own in zip(sides, (wide, tall) if transposed else (tall, wide)):
        if not _runs_on(window, own, [shape[axis] for axis in side]):
            return None
    if steps[wide[-1]] != 1 or max(tall) > min(wide):
        return None
    width = steps[tall[-1]]

    def moved(axis: int | None, by: Int) -> tuple[Int, Int]:
        if axis is None:
            return 0, 0
        return (al.mul(by, steps[axis] // width), 0) if axis <= tall[-1] else (0, al.mul(by, steps[axis]))

    row, column = (al.add(*parts) for parts in zip(*map(moved, range(len(steps)), window.offsets)))
    batch = [
        None if size == 1 or n in rows else axis for n, (axis, size) in enumerate(zip(window.axes, shape))
    ]
    return Matrix(
        window.array,
        (math.prod(window.shape) // width, width),
        transposed,
        (row, column),
        tuple(moved(axis, 1) for axis in batch[:-2]),  # type: ignore[misc]
    )


def _runs_on(window: Window, axes: Sequence[int], sizes: Sequence[int]) -> bool:
    """Whether counting through `sizes` along the input's `axes` moves by a constant step."""
    steps = strides(window.shape)
    return all(steps[outer] == steps[inner] * size for outer, inner, size in zip(axes, axes[1:], sizes[1:]))
