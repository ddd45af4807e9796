"""Shares a loop whose trips only add to a carry, or raise a peak: each lane of trips has a private copy.

    total = loop over trips: total[at] += part      →      stack = parallel loop over lanes:
                                                               stack[lane] = loop over its trips, from 0
                                                           total += sum(stack)

Trips are dealt round a fixed number of lanes, so the order of the sum never varies from run to run.
Where the copies would be large, `owners.py` has another way.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jtile.lowering.passes.accesses import carry_accesses
from jtile.lowering.passes.peaks import Peak, peak_carries, running_peaks
from jtile.lowering.schedule.owners import emit_owned, plan_ownership
from jtile.lowering.tiling.model import CostModel, likely_trips
from jtile.lowering.tiling.split import combined
from jtile.primitives.control.loop import build_loop, loop_p
from jtile.primitives.ir import Eqn, Var
from jtile.primitives.ops import elementwise as ew
from jtile.primitives.ops.creation import empty_p, uniform_like
from jtile.primitives.ops.reductions import widened
from jtile.primitives.ops.shapes import transpose_p
from jtile.primitives.ops.softmax import decay
from jtile.primitives.ops.windows import assemble_p
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int, bounds, symbols_of
from jtile.primitives.scalars.scalar import index_var
from jtile.primitives.tensor import Tensor
from jtile.primitives.types import Box, Shape, TensorType


class Reach(NamedTuple):
    """The window of a carry that a loop adds to, such as one head's rows. A private copy is no larger."""

    shape: Shape
    offsets: Box
    writes: frozenset[Eqn]


def reach(loop: Eqn, index: int) -> Reach:
    accesses = [] if index in peak_carries(loop) else carry_accesses(loop, index)
    whole = loop.invars[index].aval.shape
    shape = list(whole)
    offsets: list[Int] = [0] * len(whole)
    for axis in range(len(whole)) if {access.kind for access in accesses} == {"add"} else ():
        first, *others = {access.offsets[axis] for access in accesses}
        size = max(access.eqn.invars[1].aval.shape[axis] for access in accesses)
        if (
            not others
            and size < whole[axis]
            and symbols_of(first) <= loop.uses.symbols
            and bounds(first)[0] >= 0
        ):
            shape[axis], offsets[axis] = size, first
    return Reach(tuple(shape), tuple(offsets), frozenset(access.eqn for access in accesses))


class Fold(NamedTuple):
    time: float
    emit: Callable[[Rewriter, Eqn, Sequence[Var]], list[Var]] | None = None  # `None` leaves it to one worker


def best_fold(loop: Eqn, model: CostModel) -> Fold:
    """The fastest way to share the trips of a loop, within the budget for memory."""
    options = [Fold(alone := model.serial_time(loop))]
    if (
        loop.primitive is not loop_p
        or not loop.params["shared"]
        or loop.hints.fuse
        or alone < model.wide_time
    ):
        return options[0]
    sizes = (
        math.prod(reach(loop, n).shape) * loop.invars[n].aval.dtype.itemsize for n in loop.params["shared"]
    )
    private, trips = max(sum(sizes), 1), max(likely_trips(loop), 1)
    read = sum(var.aval.nbytes for var in loop.params["body"].uses.vars if isinstance(var.aval, TensorType))
    for lanes in range(2, min(model.workers, trips, model.most_copies(private, read)) + 1):
        time = (
            alone * -(-trips // lanes) / trips + model.wake_time(lanes) + model.private_time(private, lanes)
        )
        options.append(Fold(time, functools.partial(_emit_lanes, lanes=lanes)))
    if not running_peaks(loop) and (ownership := plan_ownership(loop, model)):
        options.append(Fold(ownership.time, functools.partial(emit_owned, plan=ownership)))
    return min(options, key=lambda fold: fold.time)


def _emit_lanes(rewriter: Rewriter, loop: Eqn, init: Sequence[Var], lanes: int) -> list[Var]:
    trips, inner = rewriter.ints(loop.params["trips"]), _Moved().going_on_from(rewriter)
    reaches = {index: reach(loop, index) for index in loop.params["shared"]}
    private, peaks = {}, {peak.carry: peak for peak in running_peaks(loop)}
    for index, (shape, offsets, writes) in reaches.items():
        whole = init[index].aval
        box = tuple(
            size if size < was else extent for size, was, extent in zip(shape, whole.shape, whole.valid)
        )
        private[index] = whole.replace(shape=shape, valid=box)
        inner.origins.update(dict.fromkeys(writes if shape != whole.shape else (), offsets))

    def lane(number: Int, *carries: Var) -> list[Var]:
        def trip(turn: Int, *own: Var) -> list[Var]:
            return inner.inline(loop.params["body"], index_var(al.add(al.mul(turn, lanes), number)), *own)

        start = [uniform_like(private[n], 0) if n in private else carry for n, carry in enumerate(carries)]
        start = [init[n] if n in peaks else var for n, var in enumerate(start)]
        turns = al.cdiv(al.sub(trips, number), lanes)
        results = build_loop(turns, start, trip, parallel=False, ranks=loop.params["ranks"])
        for index, type_ in private.items():
            stacked = transpose_p(results[index], axes=(None, *range(type_.ndim)))
            results[index] = assemble_p(
                carries[index], stacked, offsets=(number, *[0] * type_.ndim), add=False
            )
        return results

    stacks = {
        n: empty_p(shape=(lanes, *t.shape), dtype=t.dtype, valid=(lanes, *t.valid))
        for n, t in private.items()
    }
    start = [stacks.get(index, var) for index, var in enumerate(init)]
    results = build_loop(
        lanes, start, lane, parallel=True, reason=loop.params["reason"], name=loop.params["name"]
    )
    for peak in peaks.values():
        _merge(peak, init, results)
    for index in sorted(private.keys() - peak_carries(loop)):
        type_ = private[index]
        kind = "max" if type_.dtype == np.bool_ else "sum"
        total = ew.astype(Tensor(combined(widened(Tensor(results[index])).ir, kind)), type_.dtype)
        if type_.shape == init[index].aval.shape:
            results[index] = ew.add(Tensor(init[index]), total).ir
        else:
            results[index] = assemble_p(
                init[index], total.ir, offsets=rewriter.ints(reaches[index].offsets), add=True
            )
    return results


def _merge(peak: Peak, init: Sequence[Var], results: list[Var]) -> None:
    """Replaces the lanes' stacks of a peak and its sums by the whole loop's."""
    stack = results[peak.carry]
    results[peak.carry] = combined(stack, peak.kind)
    for index in peak.sums:
        earlier, lanes = (decay(Tensor(x), Tensor(results[peak.carry])) for x in (init[peak.carry], stack))
        total = Tensor(init[index]) * earlier + Tensor(combined((Tensor(results[index]) * lanes).ir))
        results[index] = total.astype(init[index].aval.dtype).ir


class _Moved(Rewriter):
    """Counts the offsets of some writes from other `origins`."""

    def __init__(self) -> None:
        super().__init__()
        self.origins: dict[Eqn, Box] = {}

    def rewrite(self, eqn: Eqn) -> Sequence[Var]:
        if eqn not in self.origins:
            return self.copy(eqn)
        return self.copy(eqn, offsets=self.ints(tuple(map(al.sub, eqn.params["offsets"], self.origins[eqn]))))
