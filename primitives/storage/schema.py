"""The ops that a stored program may hold, and what each of their params must be.

An op's own `infer` rule checks the rest: that its params and operands fit together.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jtile.primitives.ir import OPS, Var
from jtile.primitives.ops.creation import constant
from jtile.primitives.ops.gather import emit_scatter
from jtile.primitives.ops.windows import window
from jtile.primitives.scalars.expr import Int, bounds
from jtile.primitives.scalars.scalar import narrowed
from jtile.primitives.storage.fields import (
    Reader,
    axis,
    dtype,
    expect,
    flag,
    integer,
    number,
    one_of,
    optional,
    per_axis,
    sequence,
    shape,
    size,
    text,
)
from jtile.primitives.types import Shape, is_float

_MAX_STEP = 1 << 20
_SCALAR_TYPES = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))


def param_readers(expression: Callable[[Any], Int], function: Reader) -> dict[str, dict[str, Reader]]:
    """By op and param. The arguments read an expression and a `map` function of the program at hand."""

    def index(value: Any) -> Int:
        return narrowed(expression(value))

    def padding(value: Any) -> Int:
        lo, hi = bounds(width := expression(value))
        expect(lo >= 0 and hi <= _MAX_STEP, f"a padding from 0 to {_MAX_STEP}", width)
        return width

    def fill_value(value: Any) -> Any:
        return expression(value) if isinstance(value, str) else number(value)

    offsets, pair, word = per_axis(index), sequence(integer(1, _MAX_STEP), [2]), one_of("int32", "int64")
    return {
        "scalar": {"expr": expression, "dtype": lambda name: np.dtype(one_of(*_SCALAR_TYPES)(name))},
        "clamp": {"expr": expression},
        "check": {"holds": expression, "message": text, "values": sequence(expression)},
        "check_overflow": {
            "operator": one_of("add", "sub", "mul"),
            "operands": sequence(expression, [2]),
            "dtype": lambda name: np.dtype(word(name)),
        },
        "full": {"shape": shape, "dtype": dtype, "value": fill_value, "weak": flag},
        "empty": {"shape": shape, "dtype": dtype, "valid": offsets},
        "iota": {"shape": shape, "dtype": lambda name: dtype(word(name)), "axis": axis},
        "view": {"shape": shape, "offsets": offsets, "valid": per_axis(optional(index))},
        "assemble": {"offsets": offsets, "add": flag},
        "read": {"indices": offsets, "default": optional(expression)},
        "fill": {},
        "map": {"fn": function},
        "transpose": {"axes": per_axis(optional(axis))},
        "reshape": {"shape": shape},
        "broadcast": {"shape": shape},
        "stride": {"steps": per_axis(integer(-(2**40), 2**40))},
        "reduce": {"kind": text, "axes": per_axis(axis)},
        "scan": {"kind": text, "axis": axis, "reverse": flag},
        "topk": {"k": size, "largest": flag},
        "gather": {"axis": axis},
        "scatter": {"axis": axis, "add": flag},
        "unpack": {"layout": text, "matrix": sequence(size, [2])},
        "matmul": {"precision": one_of("highest", "high", "default")},
        "conv": {
            "size": sequence(integer(1, 2**40), [2]),
            "stride": pair,
            "padding": sequence(sequence(padding, [2]), [2]),
            "dilation": pair,
            "groups": size,
        },
    }


def _empty(*, shape: Shape, dtype: np.dtype, valid: tuple[Int, ...]) -> list[Var]:
    """Zeros, since nothing shows that a stored program overwrites them before it reads any."""
    zeros = constant(0, dtype, shape)
    return [zeros if valid == shape else window(zeros, shape, valid=valid)]


def _iota(*, shape: Shape, dtype: np.dtype, axis: int) -> list[Var]:
    expect(axis < len(shape), f"an axis of {shape}", axis)
    return OPS["iota"].emit(shape=shape, dtype=dtype, axis=axis)


def _accumulating(name: str) -> Callable[..., list[Var]]:
    def emit(x: Var, *, kind: str, **params: Any) -> list[Var]:
        dtype, axes = x.aval.dtype, params.get("axes", (0,))
        narrow = is_float(dtype) and dtype.itemsize < 4
        expect(not narrow and (dtype != np.bool_ or kind in ("max", "min")), "a type to accumulate in", dtype)
        expect(axes and list(axes) == sorted(set(axes)), "some axes in ascending order", axes)
        return OPS[name].emit(x, kind=kind, **params)

    return emit


def _conv(x: Var, w: Var, **params: Any) -> list[Var]:
    expect(all(0 < taps <= _MAX_STEP for taps in w.aval.shape[2:]), "a window that is not empty", w.aval)
    return OPS["conv"].emit(x, w, **params)


# The ops that rely on more than `infer` checks, because the public functions that emit them see to it.
GUARDED: dict[str, Callable[..., list[Var]]] = {
    "full": lambda *, shape, dtype, value, weak: [constant(value, dtype, shape, weak)],
    "empty": _empty,
    "iota": _iota,
    "reduce": _accumulating("reduce"),
    "scan": _accumulating("scan"),
    "scatter": lambda *operands, **params: [emit_scatter(*operands, **params)],
    "conv": _conv,
}
