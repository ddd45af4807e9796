"""Splitting the reduced axis of a matmul or reduction whose result is too small to share among workers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jtile.primitives.control.loop import build_loop
from jtile.primitives.ir import Eqn, Op, Var
from jtile.primitives.ops.creation import empty_like
from jtile.primitives.ops.matmul import matmul_p
from jtile.primitives.ops.reductions import reduce_p
from jtile.primitives.ops.shapes import transpose_p
from jtile.primitives.ops.windows import assemble_p, window
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int
from jtile.primitives.types import TensorType, replaced


def splittable_axes(eqn: Eqn) -> tuple[int, ...] | None:
    """For each operand, the axis that `eqn` reduces and that may be split; `None` for any other op."""
    if eqn.primitive is matmul_p:
        ndim = eqn.invars[0].aval.ndim
        return ndim - 1, ndim - 2
    if eqn.primitive is reduce_p:  # the outermost axis of any length
        shape = eqn.invars[0].aval.shape
        return (max(eqn.params["axes"], key=lambda axis: (min(shape[axis], 16), -axis)),)
    return None


def _infer_partial(
    *types: TensorType, op: Op, along: tuple[int, ...], chunk: int, **params: Any
) -> TensorType:
    result = op.infer(*types, **params)
    depth = al.minimum(*(type_.valid[axis] for type_, axis in zip(types, along)))
    chunks = -(-types[0].shape[along[0]] // chunk)
    return result.replace(shape=(chunks, *result.shape), valid=(al.cdiv(depth, chunk), *result.valid))


# `op` on each `chunk` of the operands' axes `along`, stacked. It lives only within the tiling pass.
partial_p = Op("partial", _infer_partial)


def tile_op(eqn: Eqn) -> tuple[Op, dict[str, Any]]:
    """The op that `eqn` applies to a tile, and its params."""
    if eqn.primitive is not partial_p:
        return eqn.primitive, eqn.params
    return eqn.params["op"], {
        name: x for name, x in eqn.params.items() if name not in ("op", "along", "chunk")
    }


def combined(partials: Var, kind: str = "sum") -> Var:
    """Reduces a stack of partial results."""
    return transpose_p(reduce_p(partials, kind=kind, axes=(0,)), axes=tuple(range(1, partials.aval.ndim)))


def emit_split(eqn: Eqn, operands: Sequence[Var], chunk: int) -> Var:
    partials = partial_p(*operands, op=eqn.primitive, along=splittable_axes(eqn), chunk=chunk, **eqn.params)
    return combined(partials, eqn.params.get("kind", "sum"))


def chunk_by_chunk(
    operands: Sequence[Var], *, op: Op, along: tuple[int, ...], chunk: int, **params: Any
) -> Var:
    """`partial_p`, as a loop."""
    result = _infer_partial(*(var.aval for var in operands), op=op, along=along, chunk=chunk, **params)

    def one_chunk(number: Int, stack: Var) -> list[Var]:
        parts = []
        for var, axis in zip(operands, along):
            start = replaced((0,) * var.aval.ndim, axis, al.mul(number, chunk))
            parts.append(window(var, replaced(var.aval.shape, axis, chunk), start))
        part = transpose_p(op(*parts, **params), axes=(None, *range(result.ndim - 1)))
        return [assemble_p(stack, part, offsets=(number, *[0] * (result.ndim - 1)), add=False)]

    return build_loop(result.valid[0], [empty_like(result)], one_chunk, parallel=False, reason="tiles")[0]
