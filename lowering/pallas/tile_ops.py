"""The ops of jtile's Pallas kernels. Each takes its extents as scalars, never as a mask.

Every one is a single equation, which the native back end turns into loops over just those extents,
and which Pallas's interpreter runs through the reference arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import mlir

from jtile.primitives.ir import Boxed, Op
from jtile.primitives.ops.gather import scatter_p
from jtile.primitives.ops.overhang import read_window, write_window
from jtile.primitives.types import Shape, TensorType

LOAD, STORE, ACCUMULATE, SCATTER = "jtile_load", "jtile_store", "jtile_accumulate", "jtile_scatter"


def _opaque(name: str, result: Callable[..., Any], compute: Callable[..., Any]) -> core.Primitive:
    """`compute` as one equation, traced only by the interpreter. Pallas cannot prune its operands."""
    primitive = core.Primitive(name)
    primitive.def_abstract_eval(result)
    mlir.register_lowering(primitive, mlir.lower_fun(compute, multiple_results=False))
    return primitive


_read_p = _opaque(
    "read_window",
    lambda data, *_, shape: jax.core.ShapedArray(shape, data.dtype),
    lambda data, *at, shape: read_window(data, shape, at[: data.ndim]),
)
_write_p = _opaque(
    "write_window",
    lambda data, *_, add: data,
    lambda data, value, *at, add: write_window(data, Boxed(value, at[data.ndim :]), at[: data.ndim], add),
)


def _scattered(*operands: Any, **params: Any) -> Any:
    arrays, extents, ndim = operands[:3], operands[3:], operands[0].ndim
    assert scatter_p.compute is not None
    return scatter_p.compute(*(Boxed(x, extents[n * ndim :][:ndim]) for n, x in enumerate(arrays)), **params)


_scatter_p = _opaque("scatter_in_place", lambda data, *_, **__: data, _scattered)


# The operands of the three memory ops are the Ref, any value, then an offset and an extent per axis.
# The box at those offsets lies inside the Ref, unless it is empty; then the offsets may be anything.
def jtile_load(ref: Any, offsets: Sequence[Any], extents: Sequence[Any], shape: Shape) -> Any:
    return _read_p.bind(ref[...], *offsets, *extents, shape=shape)


def jtile_store(ref: Any, value: Any, offsets: Sequence[Any], extents: Sequence[Any]) -> None:
    ref[...] = _write_p.bind(ref[...], value, *offsets, *extents, add=False)


def jtile_accumulate(ref: Any, value: Any, offsets: Sequence[Any], extents: Sequence[Any]) -> None:
    ref[...] = _write_p.bind(ref[...], value, *offsets, *extents, add=True)


def jtile_scatter(ref: Any, indices: Any, value: Any, boxes: Sequence[Any], axis: int, add: bool) -> None:
    """`boxes` are those of the three operands."""
    ref[...] = _scatter_p.bind(ref[...], indices, value, *jax.tree.leaves(boxes), axis=axis, add=add)


scatter = jax.jit(jtile_scatter, static_argnums=(4, 5))
load = jax.jit(jtile_load, static_argnums=3)
store = jax.jit(jtile_store)
accumulate = jax.jit(jtile_accumulate)


class TileOp(NamedTuple):
    """One application of a pure op. Extents, and expressions in `params`, are ints or run-time scalars."""

    op: Op
    operands: list[Boxed]
    params: dict[str, Any]
    box: tuple[Any, ...]  # of the results


class _Template:
    """The static part of a `TileOp`, with holes for the equation's operands."""

    def __init__(self, call: TileOp) -> None:
        self.op = call.op
        self._leaves, self._tree = jax.tree.flatten(call[1:])
        self._holes = [place for place, leaf in enumerate(self._leaves) if isinstance(leaf, jax.Array)]

    def take_operands(self) -> list[Any]:
        operands = [self._leaves[place] for place in self._holes]
        for place in self._holes:
            self._leaves[place] = None
        return operands

    def filled(self, operands: Sequence[Any]) -> TileOp:
        leaves = list(self._leaves)
        for place, operand in zip(self._holes, operands, strict=True):
            leaves[place] = operand
        return TileOp(self.op, *jax.tree.unflatten(self._tree, leaves))

    def __repr__(self) -> str:
        _, _, params, _ = self.filled(["_"] * len(self._holes))
        return f"{self.op.name}({', '.join(f'{name}={value}' for name, value in params.items())})"


bounded_p = core.Primitive("bounded")
bounded_p.multiple_results = True
bounded_p.def_abstract_eval(lambda *_, op, results: list(results))


def bounded(call: TileOp, types: Sequence[TensorType]) -> list[Any]:
    template = _Template(call)
    results = tuple(jax.core.ShapedArray(type_.shape, type_.dtype) for type_ in types)
    return bounded_p.bind(*template.take_operands(), op=template, results=results)


def decode(eqn: Any, operands: Sequence[Any]) -> TileOp:
    """The op of a `bounded` equation, holding `operands`: whatever stands for the equation's inputs."""
    return eqn.params["op"].filled(operands)


def _reference(*operands: Any, op: _Template, results: Sequence[Any]) -> list[Any]:
    call = op.filled(operands)
    assert call.op.compute is not None
    computed = call.op.compute(*call.operands, **call.params)
    return list(computed) if call.op.multiple_results else [computed]


mlir.register_lowering(bounded_p, mlir.lower_fun(_reference))
