"""jtile's own tile ops, whose operands and results carry their boxes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jtile.lowering.cpu.codegen import arithmetic, packed
from jtile.lowering.cpu.codegen.cube.conv import Slide, emit_conv
from jtile.lowering.cpu.codegen.cube.dot import emit_dot
from jtile.lowering.cpu.codegen.emitter import Emitter, Rule
from jtile.lowering.cpu.codegen.nests import copy, in_memory, store
from jtile.lowering.cpu.codegen.ops import indexing, pointwise, reductions, scans, shapes, sorting
from jtile.lowering.cpu.codegen.program import Step
from jtile.lowering.cpu.codegen.tiles import Box, Deferred, Memory, Shape, Tile
from jtile.lowering.cpu.llvm import Builder, Value
from jtile.lowering.pallas.tile_ops import decode
from jtile.primitives.ops.packing import blocking


def _indices(emitter: Emitter, scalars: Sequence[Any]) -> Box:
    return tuple(pointwise.as_index(emitter, scalar) for scalar in scalars)


def _window(emitter: Emitter, ref: Memory, shape: Shape, scalars: Sequence[Tile]) -> Memory:
    """`scalars` are an offset for each axis, and then an extent for each."""
    indices = _indices(emitter, scalars)
    return ref.window(indices[: len(shape)], shape, indices[len(shape) :])


def _store(emitter: Emitter, step: Step, ref: Memory, value: Tile, *scalars: Tile) -> None:
    place = _window(emitter, ref, value.shape, scalars)
    if step.op == "tile.accumulate":
        value = pointwise.apply(emitter, "add", place, value.within(place.box))
    store(emitter, place, value)


def _bounded(rule: Callable[..., Any], emitter: Emitter, step: Step, *inputs: Tile) -> list[Tile]:
    """Calls `rule(emitter, step, box, *operands, **params)`, with each operand cut to its box."""
    _, operands, params, extents = decode(step, inputs)
    tiles = [
        data.within(_indices(emitter, box))
        if isinstance(data, Tile)
        else pointwise.constant(emitter, data, data.dtype)
        for data, box in operands
    ]
    box = _indices(emitter, extents)
    results = rule(emitter, step, box, *tiles, **params)
    return [tile.within(box) for tile in ([results] if isinstance(results, Tile) else results)]


def _full(emitter: Emitter, step: Step, box: Box, *, value: Any, **_: Any) -> Tile:
    if isinstance(value, Tile):
        return pointwise.convert(emitter, value, step.dtype).broadcast(step.shape)
    return pointwise.constant(emitter, value, step.dtype).broadcast(step.shape)


def _map(emitter: Emitter, step: Step, box: Box, *operands: Tile, fn: Any) -> Tile:
    def function(builder: Builder, *values: Value) -> Value:
        return arithmetic.evaluate(builder, fn.jaxpr, values)[0]

    work = sum(pointwise.work_of(eqn.primitive.name) for eqn in fn.jaxpr.eqns)
    is_cast = len(operands) == 1 and [eqn.primitive.name for eqn in fn.jaxpr.eqns] == ["convert_element_type"]
    return pointwise.elementwise(emitter, function, step.dtype, operands, work, box, is_cast)


def _lookahead(emitter: Emitter, _: Step, box: Box, x: Tile, *, step: Sequence[Any]) -> Tile:
    if not isinstance(x, Memory):
        return x
    return dataclasses.replace(x, ahead=x.position(_indices(emitter, step)) - x.start)


def _topk(emitter: Emitter, step: Step, box: Box, x: Tile, *, k: int, largest: bool) -> list[Tile]:
    source = in_memory(emitter, x)
    indices = sorting.top_indices(emitter, source, k, largest)
    return [indexing.along_axis(emitter, source, indices, len(box) - 1, step.shape, box), indices]


def _gather(emitter: Emitter, step: Step, box: Box, x: Tile, indices: Tile, fill: Tile, *, axis: int) -> Tile:
    return indexing.along_axis(emitter, in_memory(emitter, x), indices, axis, step.shape, box, fill)


def _scatter(
    emitter: Emitter, step: Step, box: Box, x: Tile, indices: Tile, updates: Tile, **params: Any
) -> Tile:
    def write(destination: Memory) -> None:
        store(emitter, destination, x)
        _write_at(emitter, destination, indices, updates, **params)

    return Deferred(x.shape, x.dtype, box, write, (x, indices, updates))


def _scatter_into(emitter: Emitter, step: Step, *inputs: Any) -> None:
    extents, ndim = _indices(emitter, inputs[3:]), len(inputs[0].shape)
    ref, indices, updates = (tile.within(extents[n * ndim :][:ndim]) for n, tile in enumerate(inputs[:3]))
    [params] = (eqn.params for eqn in step.params["jaxpr"].eqns if "axis" in eqn.params)
    _write_at(emitter, ref, indices, updates, **params)


def _write_at(
    emitter: Emitter, destination: Memory, indices: Tile, updates: Tile, *, axis: int, add: bool
) -> None:
    minimum = emitter.builder.minimum
    reach = (
        extent * (size // own) if own else 0
        for extent, own, size in zip(indices.box, indices.shape, updates.shape)
    )
    both = list(map(minimum, updates.box, reach))
    inside = tuple(e if other == axis else minimum(e, destination.box[other]) for other, e in enumerate(both))
    places = indexing.along_axis(emitter, destination, indices, axis, updates.shape, inside)
    indexing.scatter(emitter, places, updates, "add" if add else None)


def _unpack(
    emitter: Emitter, step: Step, box: Box, data: Tile, *, layout: str, matrix: tuple[int, int]
) -> Tile:
    panel, group, *_ = blocking(layout, data.dtype, matrix)
    stored = data if isinstance(data, Memory) and packed.has_dense_panels(data) else copy(emitter, data)
    return packed.unpack(stored, matrix, panel, group)


def _conv(emitter: Emitter, step: Step, box: Box, x: Tile, w: Tile, *, groups: int, **window: Any) -> Tile:
    before = _indices(emitter, [before for before, _ in window["padding"]])
    slides = list(map(Slide, w.shape[2:], window["stride"], window["dilation"], before))
    return emit_conv(emitter, x, w, step.shape, box, step.dtype, slides, groups)


_BOUNDED: dict[str, Callable[..., Any]] = {
    "full": _full,
    "iota": lambda emitter, step, box, *, shape, dtype, axis: pointwise.arange(emitter, shape, axis, dtype),
    "empty": lambda _, step, box, **params: Deferred(step.shape, step.dtype, box, lambda memory: None, ()),
    "view": lambda emitter, step, box, x, *, offsets, **_: x.window(_indices(emitter, offsets), step.shape),
    "lookahead": _lookahead,
    "fill": lambda emitter, step, box, x, value: shapes.fill(emitter, x, value),
    "map": _map,
    "transpose": lambda _, step, box, x, *, axes: x.transpose(axes),
    "reshape": lambda emitter, step, box, x, *, shape: shapes.reshape(emitter, x, shape, box),
    "broadcast": lambda emitter, step, box, x, *, shape: pointwise.stretch(emitter, x, shape, box),
    "stride": lambda _, step, box, x, *, steps: shapes.strided(x, steps, step.shape, box),
    "reduce": lambda emitter, step, box, x, *, kind, axes: reductions.reduce(emitter, x, kind, axes),
    "scan": lambda emitter, step, box, x, **params: scans.scan(emitter, x, **params),
    "topk": _topk,
    "gather": _gather,
    "scatter": _scatter,
    "unpack": _unpack,
    "conv": _conv,
    "matmul": lambda emitter, step, box, a, b, *, precision: emit_dot(emitter, a, b, box, step.dtype),
}

RULES: dict[str, Rule] = {
    "tile.load": lambda emitter, step, ref, *scalars: _window(emitter, ref, step.shape, scalars),
    "tile.store": _store,
    "tile.accumulate": _store,
    "tile.scatter_into": _scatter_into,
    **{f"tile.{name}": functools.partial(_bounded, rule) for name, rule in _BOUNDED.items()},
}
