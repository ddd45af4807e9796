"""Proves which axes of a Pallas grid can run in parallel, by evaluating index maps over the whole grid."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jtile.lowering.cpu.codegen.blocks import block_axes
from jtile.lowering.cpu.codegen.program import Name, Step, read_program

MAX_GRID_POINTS = 1 << 20
_SCALAR_OPS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "sign": np.sign,
    "div": lambda x, y: np.where(y == 0, -1, (x - np.fmod(x, y)) // y),
    "rem": lambda x, y: np.where(y == 0, x, np.fmod(x, y)),
    "min": np.minimum, "max": np.maximum, "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal,
    "gt": np.greater, "ge": np.greater_equal,
    "select_n": lambda which, *cases: np.choose(which, cases, mode="clip"),
    "convert_element_type": np.asarray,
}  # fmt: skip


class Known(dict[Name, Any]):
    """The integer scalars of a program that can be computed now; the others are `None`."""

    def __missing__(self, name: Name) -> Any:
        return name.constant

    def learn(self, step: Step) -> None:
        operands = [self[name] for name in step.inputs]
        is_integer = all(not name.shape and name.dtype.kind in "biu" for name in step.inputs + step.outputs)
        if step.op in _SCALAR_OPS and is_integer and all(operand is not None for operand in operands):
            with np.errstate(all="ignore"):
                self[step.outputs[0]] = np.asarray(_SCALAR_OPS[step.op](*operands)).astype(step.dtype)


def parallel_axes(
    jaxpr: Any, mapping: Any, written: Collection[int], aliases: Mapping[int, int]
) -> list[int]:
    """The axes along which grid steps never meet. `written` and `aliases` give positions of refs."""
    grid, first = mapping.grid, mapping.num_index_operands
    if not all(isinstance(size, int) for size in grid) or not 1 < math.prod(grid) <= MAX_GRID_POINTS:
        return []
    if any(position < first for position in written):
        return []
    ids = np.indices(grid, np.int32).reshape(len(grid), -1)
    inputs = read_program(jaxpr).inputs
    axes = list(range(len(grid)))
    for position in written:
        group = [position, *(a if b == position else b for a, b in aliases.items() if position in (a, b))]
        mappings = [mapping.block_mappings[ref - first] for ref in group if inputs[ref].users]
        numbers = [_block_numbers(each, ids) for each in mappings]
        if any(each.block_shape != mappings[0].block_shape for each in mappings):
            return []
        known = [n for n in zip(*numbers) if all(each is not None for each in n)]
        blocks = np.zeros(ids.shape[1] * len(mappings), np.int64)
        for each in known:
            blocks = np.unique(blocks * (np.max(each) + 1) + np.concatenate(each), return_inverse=True)[1]
        axes = [axis for axis in axes if _determines(blocks, np.tile(ids[axis], len(mappings)))]
    if not mapping.scratch_avals:
        return axes
    # Scratch carries from each step to the next, so only leading axes qualify, and only if it starts afresh.
    for count in range(len(grid), 0, -1):
        if axes[:count] == list(range(count)) and _initialises_scratch(jaxpr, mapping, count):
            return axes[:count]
    return []


def _block_numbers(mapping: Any, ids: np.ndarray) -> list[Any]:
    """For each axis, the block at each grid point, or `None` if that is unknown or blocks may overlap."""
    program = read_program(mapping.index_map_jaxpr)
    known = Known(zip(program.inputs, ids))
    for step in program.steps:
        known.learn(step)
    numbers: list[Any] = []
    for name, axis in zip(program.outputs, block_axes(mapping)):
        starts = (
            None
            if known[name] is None
            else np.broadcast_to(known[name], ids.shape[1]).astype(np.int64) * axis.scale
        )
        if starts is None or not axis.size or np.any(starts % axis.size) or starts.min() < 0:
            numbers.append(None)
        else:
            numbers.append(np.minimum(starts, axis.padded - axis.size) // axis.size)
    return numbers


def _determines(blocks: np.ndarray, ids: np.ndarray) -> bool:
    """Whether all grid points that share a block share their id."""
    owners = np.zeros(len(blocks), ids.dtype)
    owners[blocks] = ids
    return bool(np.all(owners[blocks] == ids))


def _initialises_scratch(jaxpr: Any, mapping: Any, count: int) -> bool:
    """Whether a step whose ids from `count` on are 0 overwrites all of a scratch ref before it reads any."""

    def walk(body: Any, values: Sequence[Any], stale: Sequence[bool]) -> list[bool] | None:
        """Which inputs are still stale at the end, or `None` if a stale one may be read."""
        program = read_program(body)
        known = Known(zip(program.inputs, values))
        unset = {name for name, is_stale in zip(program.inputs, stale) if is_stale}
        for step in program.steps:
            known.learn(step)
            if step.op == "program_id" and step.params["axis"] >= count:
                known[step.outputs[0]] = np.zeros((), step.dtype)
            if unset.isdisjoint(step.inputs):
                continue
            ref, *others = step.inputs
            if step.op == "cond" and known[ref] is not None:
                branch = step.params["branches"][int(known[ref])]
                if (left := walk(branch, [known[n] for n in others], [n in unset for n in others])) is None:
                    return None
                unset -= {name for name, is_stale in zip(others, left) if not is_stale}
            elif step.op == "swap" and not step.outputs[0].users and [n.shape for n in others] == [ref.shape]:
                unset.remove(ref)
            else:
                return None
        return [name in unset for name in program.inputs]

    refs = len(jaxpr.invars)
    stale = [position >= refs - len(mapping.scratch_avals) for position in range(refs)]
    left = walk(jaxpr, [None] * refs, stale)
    # What is still stale could be read by a later step, unless there is none or nothing uses it.
    used = [bool(name.users) for name in read_program(jaxpr).inputs]
    return left is not None and (count == len(mapping.grid) or not any(np.logical_and(left, used)))
