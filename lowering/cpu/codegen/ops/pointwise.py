"""Elementwise operations. They stay lazy, unless every operand is a scalar."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jtile.lowering.cpu.codegen import arithmetic, conversions
from jtile.lowering.cpu.codegen.context import Context
from jtile.lowering.cpu.codegen.nests import materialise
from jtile.lowering.cpu.codegen.tiles import Box, Map, Shape, Splat, Tile, iota, scalar
from jtile.lowering.cpu.llvm import I64, Builder, Int, Value, known

_ONE_INSTRUCTION = "abs add and convert_element_type eq ge gt le lt mul ne neg not or select_n square sub xor"
_A_FEW = "clamp integer_pow max min shift_left shift_right_arithmetic shift_right_logical"
_WORK = dict.fromkeys(_ONE_INSTRUCTION.split(), 1) | dict.fromkeys(_A_FEW.split(), 3)


def work_of(primitive: str) -> int:
    """Roughly the instructions that a `lax` primitive takes."""
    return _WORK.get(primitive, 16)


def constant(context: Context, number: Any, dtype: Any) -> Splat:
    dtype = np.dtype(dtype)
    return Splat((), dtype, (), conversions.constant(context.builder, number, dtype))


def index_tile(context: Context, index: Int) -> Splat:
    return Splat((), np.dtype(np.int64), (), context.builder.value(index))


def as_index(context: Context, x: Tile | int) -> Int:
    """A 0-d integer or boolean tile as an i64."""
    if not isinstance(x, Tile):
        return int(x)
    return known(context.builder.resize(scalar(context.builder, x), I64, signed=x.dtype.kind == "i"))


def stretch(context: Context, x: Tile, shape: Shape, box: Box) -> Tile:
    """Broadcasts `x`, evaluating it first if repeating it would repeat work."""
    if x.shape != shape and (x.size == 1 or (x.cost and x.size < np.prod(shape))):
        x = materialise(context, x)
    return x if x.shape == shape else x.broadcast(shape, box)


def broadcast_to(context: Context, x: Tile, shape: Shape) -> Tile:
    """As in NumPy, of a whole array."""
    return stretch(
        context, x.transpose([*[None] * (len(shape) - len(x.shape)), *range(len(x.shape))]), shape, shape
    )


def elementwise(
    context: Context,
    function: Callable[..., Value],
    dtype: Any,
    operands: Sequence[Tile],
    work: int = 1,
    box: Sequence[Int] | None = None,
    is_cast: bool = False,
) -> Tile:
    """`function(builder, *values)` of operands that are 0-d or of equal rank. By default boxes intersect."""
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    if box is None:
        whole = [x for x in operands if x.shape]
        extents = ([x.box[axis] for x in whole if x.shape[axis] == size] for axis, size in enumerate(shape))
        box = [functools.reduce(context.builder.minimum, each) for each in extents]
    box = tuple(map(known, box))
    inputs = tuple(stretch(context, x, shape, box) if shape else materialise(context, x) for x in operands)
    if len(values := [x.value for x in inputs if isinstance(x, Splat)]) == len(inputs):
        return Splat(shape, np.dtype(dtype), box, function(context.builder, *values))
    return Map(shape, np.dtype(dtype), box, function, inputs, work, is_cast)


def apply(context: Context, primitive: str, *operands: Tile, dtype: Any = None, **params: Any) -> Tile:
    """An elementwise `lax` primitive. The result's `dtype` defaults to the last operand's."""
    dtypes = [x.dtype for x in operands]
    dtype = np.dtype(dtypes[-1] if dtype is None else dtype)

    def function(builder: Builder, *values: Value) -> Value:
        return arithmetic.apply(builder, primitive, values, dtypes, dtype, params)

    return elementwise(
        context, function, dtype, operands, work_of(primitive), is_cast=primitive == "convert_element_type"
    )


def convert(context: Context, x: Tile, dtype: Any) -> Tile:
    return x if x.dtype == dtype else apply(context, "convert_element_type", x, dtype=dtype, new_dtype=dtype)


def arange(context: Context, shape: Shape, axis: int, dtype: Any) -> Tile:
    wide = np.dtype(dtype) == np.int64 or shape[axis] >= 1 << 31
    return convert(context, iota(shape, axis, np.int64 if wide else np.int32), dtype)


def ranked(context: Context, x: Tile, largest: bool, nan_first: bool = False) -> Tile:
    """Signed integers that rise with `x`, or fall if not `largest`. NaN is above infinity, and -0 is 0."""
    type = conversions.register_type(x.dtype)
    dtype = np.dtype(np.int64 if type.bits == 64 else np.int32)
    integer, top = conversions.register_type(dtype), (1 << 8 * dtype.itemsize - 1) - 1

    def function(builder: Builder, value: Value) -> Value:
        if not type.is_float:
            key = builder.resize(value, integer, signed=x.dtype.kind == "i")
            key = key ^ ~top if x.dtype.kind == "u" else key
            return key if largest else ~key
        bits = builder.bitcast(value, integer)
        key = builder.select(builder.compare("<", bits, 0), ~top - bits, bits)
        nan = top if largest or nan_first else ~top
        return builder.select(builder.compare("uno", value, value), nan, key if largest else -key)

    return elementwise(context, function, dtype, [x], 4)
