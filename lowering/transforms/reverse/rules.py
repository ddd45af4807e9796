"""The reverse rules of the ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jtile.lowering.transforms.activity import active_operands
from jtile.lowering.transforms.boxes import cast, cut, filled, padded, part, placed
from jtile.lowering.transforms.elementwise import extremes, pullback
from jtile.lowering.transforms.reverse import control, products
from jtile.lowering.transforms.reverse.sweep import Sweep
from jtile.primitives.control.loop import build_loop
from jtile.primitives.ir import Eqn, Var
from jtile.primitives.ops import elementwise as ew
from jtile.primitives.ops import reductions
from jtile.primitives.ops.creation import iota
from jtile.primitives.ops.gather import scatter_p, take_along_axis
from jtile.primitives.ops.packing import pack
from jtile.primitives.ops.shapes import broadcast_to, flip, rearrange, reshape
from jtile.primitives.ops.windows import fill, read_p, written_box
from jtile.primitives.scalars.expr import Int
from jtile.primitives.scalars.scalar import narrowed
from jtile.primitives.tensor import Tensor
from jtile.primitives.types import replaced

_SPARSE = 16  # a gather takes less than one in so many elements, or slices of at least so many


def _each_operand(rule: Callable[..., Tensor]) -> Callable[..., None]:
    """A rule from `rule(cotangent, place, result, *operands, **params)`, which gives one operand's term."""

    def pull(sweep: Sweep, eqn: Eqn, cotangent: Tensor) -> None:
        tensors = [Tensor(var) for var in (*eqn.outvars, *eqn.invars)]
        # A large cotangent is narrowed at once, to save memory. Rounding a tile of one would gain nothing.
        if not sweep.captured or eqn.primitive.name not in ("map", "transpose", "reshape"):
            cotangent = cast(cotangent, tensors[0].dtype)
        for place in active_operands(eqn, sweep.active):
            term = rule(cotangent, place, *tensors, **eqn.params)
            sweep.add(eqn.invars[place], term)

    return pull


def _unary(rule: Callable[..., Tensor]) -> Callable[..., None]:
    return _each_operand(lambda cotangent, _, __, x, **params: rule(cotangent, x, **params))


def _summed_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """The reverse of broadcasting."""
    axes = [axis for axis in range(x.ndim) if not shape or shape[axis] != x.shape[axis]]
    return reductions.sum(reductions.widened(x), axes, keepdims=bool(shape)) if axes else x


def _map(cotangent: Tensor, place: int, result: Tensor, *operands: Tensor, fn: Any) -> Tensor:
    if not fn.flattened and [eqn.primitive.name for eqn in fn.jaxpr.eqns] == ["convert_element_type"]:
        return cotangent
    derivative = pullback(fn, place)
    assert derivative is not None
    return _summed_to(derivative([cotangent], [x.ir for x in operands], result.ir), operands[place].shape)


def _reduce(cotangent: Tensor, _: int, result: Tensor, x: Tensor, *, kind: str, axes: Any) -> Tensor:
    if kind == "sum":
        return broadcast_to(cotangent, x.shape)
    hit, share = extremes(x, result, axes)
    return ew.where(hit, cotangent * share, 0)


def _scan(cotangent: Tensor, x: Tensor, *, kind: str, axis: int, reverse: bool) -> Tensor:
    whole = padded(cotangent, replaced(cotangent.type.valid, axis, x.type.valid[axis]))
    return reductions.cumsum(whole if reverse else cotangent, axis, reverse=not reverse)


def _transpose(cotangent: Tensor, x: Tensor, *, axes: tuple[int | None, ...]) -> Tensor:
    return rearrange(cotangent, [axes.index(axis) if axis in axes else None for axis in range(x.ndim)])


def _reshape(cotangent: Tensor, _: int, result: Tensor, x: Tensor, *, shape: Any) -> Tensor:
    wide = [[size for size in one.shape if size != 1] for one in (x, result)]
    return reshape(cotangent if wide[0] == wide[1] else fill(cotangent), x.shape)


def _stride(cotangent: Tensor, x: Tensor, *, steps: tuple[int, ...]) -> Tensor:
    box = [have if step == 1 else own for have, own, step in zip(cotangent.type.valid, x.type.valid, steps)]
    spread = padded(part(products.dilated(cotangent, [abs(step) for step in steps]), x.shape), box)
    backward = [axis for axis, step in enumerate(steps) if step < 0]
    return flip(spread, backward) if backward else spread


def _unpack(cotangent: Tensor, _: Tensor, *, layout: str, matrix: Any) -> Tensor:
    return pack(cotangent, layout).data


def _fill(cotangent: Tensor, place: int, _: Tensor, x: Tensor, value: Tensor) -> Tensor:
    if place == 0:
        return cotangent
    return _summed_to(ew.where(fill(filled(x.type, False, np.dtype(bool)), True), cotangent, 0), ())


def _view(sweep: Sweep, eqn: Eqn, cotangent: Tensor) -> None:
    sweep.add_at(eqn.invars[0], cotangent, eqn.params["offsets"])


def _assemble(sweep: Sweep, eqn: Eqn, cotangent: Tensor) -> None:
    (dst, src), offsets = eqn.invars, eqn.params["offsets"]
    written = written_box(dst.aval, src.aval, offsets)
    sweep.add(src, part(cotangent, src.aval.shape, offsets, written))
    if not eqn.params["add"] and dst not in sweep.blank:
        cotangent = placed(cotangent, filled(src.aval, 0, cotangent.dtype), offsets)
    sweep.add(dst, cotangent)


def _add_at_indices(sweep: Sweep, x: Var, indices: Tensor, cotangent: Tensor, axis: int) -> None:
    """The reverse of a gather from `x`."""
    others = replaced(x.aval.shape, axis, 0) == replaced(cotangent.shape, axis, 0)
    if others and x.aval.size <= _SPARSE * cotangent.size < _SPARSE * _SPARSE * indices.size:
        updates = reductions.widened(cotangent)
        zeros = filled(x.aval, 0, updates.dtype)
        return sweep.add(x, Tensor(scatter_p(zeros.ir, indices.ir, updates.ir, axis=axis, add=True)))
    # A slice at a time, in place, at a cost that does not depend on the size of `x`.
    walked = [one for one in range(indices.ndim) if indices.shape[one] != 1]
    shape = [1 if one in walked else size for one, size in enumerate(cotangent.shape)]

    def walk(at: dict[int, Int], total: Var) -> list[Var]:
        if len(at) < len(walked):
            next_axis = walked[len(at)]
            trips = cotangent.type.valid[next_axis]
            return build_loop(trips, [total], lambda n, inner: walk({**at, next_axis: n}, inner))
        position = tuple(at.get(one, 0) for one in range(indices.ndim))
        offsets = [n if size != 1 else 0 for n, size in zip(position, x.aval.shape)]
        offsets[axis] = narrowed(read_p(indices.ir, indices=position, default=None).aval.expr)
        return [placed(Tensor(total), part(cotangent, shape, position), offsets, add=True).ir]

    [sweep.cotangents[x]] = walk({}, sweep.accumulator(x).ir)


def _gather(sweep: Sweep, eqn: Eqn, cotangent: Tensor) -> None:
    (x, at, default), axis = eqn.invars, eqn.params["axis"]
    indices = Tensor(at)
    if x in sweep.active:
        _add_at_indices(sweep, x, indices, cotangent, axis)
    if default in sweep.active:
        missed = take_along_axis(filled(x.aval, False, np.dtype(bool)), indices, axis, fill_value=True)
        sweep.add(default, _summed_to(ew.where(missed, cotangent, 0), ()))


def _topk(sweep: Sweep, eqn: Eqn, cotangent: Tensor, _: None) -> None:
    _add_at_indices(sweep, eqn.invars[0], Tensor(eqn.outvars[1]), cotangent, cotangent.ndim - 1)


def _scatter(
    cotangent: Tensor,
    place: int,
    _: Tensor,
    dst: Tensor,
    indices: Tensor,
    src: Tensor,
    *,
    axis: int,
    add: bool,
) -> Tensor:
    if add:
        return take_along_axis(cotangent, indices, axis) if place else cotangent
    order = cut(broadcast_to(iota(src.shape, axis), src.shape), src.type.valid)
    last = Tensor(scatter_p(filled(dst.type, -1, order.dtype).ir, indices.ir, order.ir, axis=axis, add=False))
    if place == 0:
        return ew.where(last < 0, cotangent, 0)
    wins = take_along_axis(last, indices, axis, fill_value=-1) == order
    return ew.where(wins, take_along_axis(cotangent, indices, axis), 0)


RULES: dict[str, Callable[..., None]] = {
    "view": _view,
    "assemble": _assemble,
    "fill": _each_operand(_fill),
    "copy": _unary(lambda cotangent, _: cotangent),
    "transpose": _unary(_transpose),
    "reshape": _each_operand(_reshape),
    "broadcast": _unary(lambda cotangent, x, *, shape: _summed_to(cotangent, x.shape)),
    "stride": _unary(_stride),
    "unpack": _unary(_unpack),
    "map": _each_operand(_map),
    "reduce": _each_operand(_reduce),
    "scan": _unary(_scan),
    "topk": _topk,
    "gather": _gather,
    "scatter": _each_operand(_scatter),
    "matmul": _each_operand(products.matmul),
    "conv": _each_operand(products.conv),
    "cond": control.cond,
    "gradient": control.gradient,
    "loop": control.loop,
    "while_loop": control.while_loop,
}
