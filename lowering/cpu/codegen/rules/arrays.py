"""The `lax` primitives on whole arrays."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np
from jax import lax

from jtile.lowering.cpu.codegen.arithmetic import ELEMENTWISE
from jtile.lowering.cpu.codegen.emitter import Emitter, Rule
from jtile.lowering.cpu.codegen.nests import copy, in_memory, materialise
from jtile.lowering.cpu.codegen.ops import indexing, pointwise, reductions, scans, shapes, sorting
from jtile.lowering.cpu.codegen.ops.shapes import clamp_start
from jtile.lowering.cpu.codegen.program import Step
from jtile.lowering.cpu.codegen.tiles import Reindexing, Tile, dense
from jtile.lowering.cpu.llvm import Int


def _elementwise(emitter: Emitter, step: Step, *operands: Tile) -> Tile:
    params = {name: value for name, value in step.params.items() if name != "dtype"}
    return pointwise.apply(emitter, step.op, *operands, dtype=step.dtype, **params)


def _bitcast(emitter: Emitter, step: Step, x: Tile) -> Tile:
    if step.shape == x.shape:
        return _elementwise(emitter, step, x)
    memory = copy(emitter, x)
    return dense(step.shape, step.dtype, memory.base, memory.buffer)


def _platform_index(emitter: Emitter, step: Step) -> Tile:
    suits = [platforms is None or "cpu" in platforms for platforms in step.params["platforms"]]
    return pointwise.constant(emitter, suits.index(True), step.dtype)


def _others(x: Tile, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(len(x.shape)) if axis not in axes]


def _placed(x: Tile, axes: Sequence[int], rank: int) -> Tile:
    """`x` with its axes at the positions `axes`, among unit axes."""
    return x.transpose([list(axes).index(axis) if axis in axes else None for axis in range(rank)])


def _broadcast_in_dim(emitter: Emitter, step: Step, x: Tile) -> Tile:
    x = _placed(x, step.params["broadcast_dimensions"], len(step.shape))
    box = tuple(extent if old == new else new for extent, old, new in zip(x.box, x.shape, step.shape))
    return pointwise.stretch(emitter, x, step.shape, box)


def _reshape(emitter: Emitter, step: Step, x: Tile) -> Tile:
    if order := step.params.get("dimensions") if step.op == "reshape" else None:
        x = x.transpose(order)
    return shapes.reshape(emitter, x, step.shape, step.shape)


def _tile(emitter: Emitter, step: Step, x: Tile) -> Tile:
    shape = tuple(size for pair in zip(step.params["reps"], x.shape) for size in pair)
    repeated = pointwise.stretch(emitter, _placed(x, range(1, len(shape), 2), len(shape)), shape, shape)
    return shapes.reshape(emitter, repeated, step.shape, step.shape)


def _split(emitter: Emitter, step: Step, x: Tile) -> list[Tile]:
    axis = step.params["axis"]
    starts = [0, *itertools.accumulate(step.params["sizes"])]
    return [x.window([0] * axis + [int(start)], part.shape) for start, part in zip(starts, step.outputs)]


def _stack(emitter: Emitter, step: Step, *parts: Tile) -> Tile:
    axis, rank = step.params["axis"], len(step.shape)
    axes = [other for other in range(rank) if other != axis]
    return shapes.concatenate(emitter, [_placed(part, axes, rank) for part in parts], axis)


def _unstack(emitter: Emitter, step: Step, x: Tile) -> list[Tile]:
    axis = step.params["axis"]
    return [x.transpose(_others(x, [axis]), [0] * axis + [i]) for i in range(x.shape[axis])]


def _starts(emitter: Emitter, x: Tile, shape: Sequence[int], starts: Sequence[Tile]) -> list[Int]:
    return [
        clamp_start(emitter.builder, pointwise.as_index(emitter, start), size, length, wrap=False)
        for start, size, length in zip(starts, shape, x.shape)
    ]


def _dynamic_slice(emitter: Emitter, step: Step, x: Tile, *starts: Tile) -> Tile:
    return x.window(_starts(emitter, x, step.shape, starts), step.shape)


def _dynamic_update_slice(emitter: Emitter, step: Step, x: Tile, update: Tile, *starts: Tile) -> Tile:
    return shapes.overwrite(emitter, x, update, _starts(emitter, x, update.shape, starts))


def _pad(emitter: Emitter, step: Step, x: Tile, value: Tile) -> Tile:
    config = step.params["padding_config"]
    steps = [interior + 1 for _, _, interior in config]
    cropped = [-(min(low, 0) // gap) for (low, _, _), gap in zip(config, steps)]
    offsets = [low + lost * gap for (low, _, _), lost, gap in zip(config, cropped, steps)]
    rest = x.window(cropped, [max(size - lost, 0) for size, lost in zip(x.shape, cropped)])
    return shapes.overwrite(emitter, value.broadcast(step.shape), rest, offsets, steps)


def _reduce(kind: str, emitter: Emitter, step: Step, x: Tile) -> Tile:
    axes = step.params["axes"]
    return materialise(emitter, reductions.reduce(emitter, x, kind, axes)).transpose(_others(x, axes))


def _argreduce(emitter: Emitter, step: Step, x: Tile) -> Tile:
    [axis] = step.params["axes"]
    indices = materialise(emitter, reductions.argreduce(emitter, x, step.op == "argmax", axis))
    return pointwise.convert(emitter, indices.transpose(_others(x, [axis])), step.dtype)


def _cumulate(kind: str, emitter: Emitter, step: Step, x: Tile) -> Tile:
    return scans.scan(emitter, x, kind, step.params["axis"], step.params["reverse"])


def _ordered(emitter: Emitter, tiles: Sequence[Tile], axis: int, k: int, largest: bool) -> list[Tile]:
    """The tiles in the order of the first one's best `k` along `axis`, and then that order."""
    order = [*_others(tiles[0], [axis]), axis]
    back = [order.index(other) for other in range(len(order))]
    rows = [in_memory(emitter, tile).transpose(order) for tile in tiles]
    indices = sorting.top_indices(emitter, rows[0], k, largest)
    picked = [
        indexing.along_axis(emitter, tile, indices, len(order) - 1, indices.shape, indices.box)
        for tile in rows
    ]
    return [tile.transpose(back) for tile in (*picked, indices)]


def _top_k(emitter: Emitter, step: Step, x: Tile) -> list[Tile]:
    return _ordered(emitter, [x], step.params.get("axis", -1) % len(x.shape), step.params["k"], largest=True)


def _sort(emitter: Emitter, step: Step, *operands: Tile) -> list[Tile]:
    axis, tiles = step.params["dimension"], list(operands)
    for key in reversed(range(step.params["num_keys"])):  # stable passes, the least significant key first
        tiles = _ordered(emitter, [tiles[key], *tiles], axis, step.shape[axis], largest=False)[1:-1]
    return tiles


def _windows(
    emitter: Emitter,
    step: Step,
    x: Tile,
    indices: Tile,
    shape: tuple[int, ...],
    numbers: Sequence[Sequence[int]],
) -> indexing.Lookup:
    """The windows of `x` that a gather reads or a scatter writes, laid out as an array of `shape`."""
    window_axes, collapsed, indexed, x_batch, index_batch = map(list, numbers)
    batch_axes = [axis for axis in range(len(shape)) if axis not in window_axes]
    moved = dict(zip(window_axes, _others(x, collapsed + x_batch)))
    sizes = {old: shape[new] for new, old in moved.items()}
    moved.update((batch_axes[position], axis) for axis, position in zip(x_batch, index_batch))
    limits = [x.shape[axis] - sizes.get(axis, 1) + 1 for axis in indexed]
    mode, modes, starts = step.params["mode"], lax.GatherScatterMode, {}
    for column, (axis, limit) in enumerate(zip(indexed, limits)):
        start = indices.transpose(range(len(batch_axes)), [0] * len(batch_axes) + [column])
        start = pointwise.convert(emitter, start, np.int64)
        if mode == modes.CLIP or (step.op == "gather" and mode != modes.FILL_OR_DROP):
            low, high = (pointwise.constant(emitter, end, np.int64) for end in (0, limit - 1))
            start = pointwise.apply(emitter, "clamp", low, start, high)
        starts[axis] = _placed(start, batch_axes, len(shape))
    how = Reindexing(shape, shape, tuple((moved[a], 1) if a in moved else None for a in range(len(shape))))
    fill = pointwise.constant(emitter, step.params.get("fill_value") or 0, x.dtype)
    return indexing.lookup(emitter, in_memory(emitter, x), how, starts, fill, limits)


def _gather(emitter: Emitter, step: Step, x: Tile, indices: Tile) -> Tile:
    return _windows(emitter, step, x, indices, step.shape, step.params["dimension_numbers"])


def _scatter(
    combine: str | None, emitter: Emitter, step: Step, x: Tile, indices: Tile, updates: Tile
) -> Tile:
    result = copy(emitter, x)
    places = _windows(emitter, step, result, indices, updates.shape, step.params["dimension_numbers"])
    indexing.scatter(emitter, places, updates, combine)
    return result


_KINDS = ("sum", "prod", "max", "min")
RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(("multiple_of", "max_contiguous", "optimization_barrier"), lambda _, step, *xs: xs),
    "debug_barrier_p": lambda *_: None,  # one thread runs a whole step of the grid
    "iota": lambda emitter, step: pointwise.arange(emitter, step.shape, step.params["dimension"], step.dtype),
    "empty": lambda emitter, step: pointwise.constant(emitter, 0, step.dtype).broadcast(step.shape),
    "broadcast_in_dim": _broadcast_in_dim,
    "broadcast_to": lambda emitter, step, x: pointwise.broadcast_to(emitter, x, step.shape),
    "reshape": _reshape,
    "squeeze": _reshape,
    "tile": _tile,
    "transpose": lambda _, step, x: x.transpose(step.params["permutation"]),
    "rev": lambda _, step, x: shapes.flip(x, step.params["dimensions"]),
    "slice": lambda _, step, x: x.window(
        step.params["start_indices"], step.shape, None, step.params["strides"]
    ),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "concatenate": lambda emitter, step, *parts: shapes.concatenate(emitter, parts, step.params["dimension"]),
    "split": _split,
    "stack": _stack,
    "unstack": _unstack,
    "pad": _pad,
    **{f"reduce_{kind}": functools.partial(_reduce, kind) for kind in (*_KINDS, "and", "or", "xor")},
    **{f"cum{kind}": functools.partial(_cumulate, kind) for kind in _KINDS},
    "argmax": _argreduce,
    "argmin": _argreduce,
    "top_k": _top_k,
    "sort": _sort,
    "gather": _gather,
    "scatter": functools.partial(_scatter, None),
    **{f"scatter-{op}": functools.partial(_scatter, op) for op in ("add", "sub", "mul", "min", "max")},
    "bitcast_convert_type": _bitcast,
    "platform_index": _platform_index,
}
