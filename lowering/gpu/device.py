"""The few operations that Pallas lacks on a GPU, as inline device code. Each takes scalars or vectors.

Mosaic GPU's interpreter cannot run such code, so the tests hold a model of each.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, math, memref
from jaxlib.mlir.dialects import llvm

from jtile.primitives import compat

WARPS, LANES = 4, 32
# The layout of every vector: a warp for each row, and its lanes side by side. Since a lane holds no two
# neighbours, no access needs more alignment than one element has.
ROWS = plgpu.Layout.TILED(
    plgpu.Tiling(((WARPS, LANES), (1,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)


def _typed(like: Any, dtype: Any) -> Any:
    return plgpu.ShapeDtypeStruct(like.shape, dtype, layout=ROWS if like.shape else plgpu.Layout.WG_SPLAT(()))


def in_rows(x: Any) -> Any:
    """A vector of one repeated value has a layout of its own, which inline code would not be given in."""
    return plgpu.layout_cast(x, ROWS) if x.shape else x


def _elements(array: Any) -> list[Any]:
    """The elements of `array` that one thread holds."""
    if not array.shape:
        return [array.registers.item()]
    found: list[Any] = []
    array.foreach(lambda element, _: found.append(element))
    return found


def _each(function: Callable[..., Any], result: Any, *arrays: Any) -> Any:
    signed = result.dtype.kind == "i" if result.dtype.kind in "iu" else None
    elements = map(function, *map(_elements, arrays))
    if not result.shape:
        return mgpu.FragmentedArray.splat(next(elements), (), is_signed=signed)
    return arrays[0].foreach(lambda *_: next(elements), create_array=True, is_signed=signed)


def _as_index(place: Any) -> Any:
    return arith.index_cast(ir.IndexType.get(), place)


def gather(ref: Any, places: Any) -> Any:
    """The elements of a flat Ref at `places`, which must lie inside it."""
    result = _typed(places, ref.dtype)

    @plgpu.inline_mgpu(arg_types=(compat.read_only_ref(plgpu), result.layout), return_type=result)
    def gather(_: Any, ref: Any, places: Any) -> Any:
        return _each(lambda place: memref.load(ref, [_as_index(place)]), result, places)

    return gather(ref, in_rows(places))


def _add_atomically(value: Any, ref: Any, index: list[Any]) -> None:
    offset = arith.index_cast(ir.IntegerType.get_signless(64), index[0])
    address = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(ref), [offset], value.type)
    add = llvm.AtomicBinOp.fadd if isinstance(value.type, ir.FloatType) else llvm.AtomicBinOp.add
    llvm.atomicrmw(add, address, value, llvm.AtomicOrdering.monotonic, syncscope="device")


def scatter(ref: Any, places: Any, values: Any, add: bool = False) -> None:
    """Writes a vector to a flat Ref, or adds it atomically, except where its place is negative."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), ROWS, ROWS))
    def scatter(_: Any, ref: Any, places: Any, values: Any) -> None:
        for place, value in zip(_elements(places), _elements(values), strict=True):
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.sge, place, mgpu.c(0, place.type))):
                (_add_atomically if add else memref.store)(value, ref, [_as_index(place)])

    scatter(ref, in_rows(places), in_rows(values))


def barrier() -> None:
    """Waits for the block's threads, and makes what each has written visible to the others."""

    @plgpu.inline_mgpu()
    def barrier(_: Any) -> None:
        mgpu.warpgroup_barrier()

    barrier()


def library(name: str, *operands: Any) -> Any:
    """The float32 function of CUDA's math library that MLIR calls `name`."""
    result = _typed(operands[0], np.dtype(np.float32))

    @plgpu.inline_mgpu(arg_types=(result.layout,) * len(operands), return_type=result)
    def library(_: Any, *arrays: Any) -> Any:
        return _each(getattr(math, name), result, *arrays)

    return library(*map(in_rows, operands))


def rounded(name: str, a: Any, b: Any) -> Any:
    """The float32 `"add"`, `"sub"` or `"mul"`, which nothing may fuse with its neighbours.

    Mosaic's own may become a multiply-add in one place and not in another, and a value that is computed
    twice would then differ from itself. PTX never fuses an instruction that names its rounding.
    """
    result = _typed(a, np.dtype(np.float32))

    @plgpu.inline_mgpu(arg_types=(result.layout,) * 2, return_type=result)
    def rounded(_: Any, *arrays: Any) -> Any:
        code = f"{name}.rn.f32 $0, $1, $2;"
        return _each(lambda *xs: llvm.inline_asm(xs[0].type, list(xs), code, "=f,f,f"), result, *arrays)

    return rounded(in_rows(a), in_rows(b))


def bitcast(x: Any, dtype: np.dtype) -> Any:
    """Pallas's own takes no scalars."""
    if x.dtype == dtype:
        return x
    result = _typed(x, dtype)

    @plgpu.inline_mgpu(arg_types=(result.layout,), return_type=result)
    def bitcast(_: Any, array: Any) -> Any:
        return _each(
            lambda element: arith.bitcast(mgpu.utils.dtype_to_ir_type(dtype), element), result, array
        )

    return bitcast(in_rows(x))
