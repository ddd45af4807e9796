"""Which loops of a launch make up its grid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jtile.primitives.control.loop import loop_p
from jtile.primitives.ir import Eqn, Region, Var
from jtile.primitives.scalars.expr import Int, bounds, symbols_of

# Ops that cost next to nothing, so every grid step can repeat them.
LAYOUT_OPS = frozenset({"view", "transpose", "reshape", "broadcast", "stride", "unpack"})
SOURCE_OPS = frozenset({"full", "iota", "empty"})
SCALAR_OPS = frozenset({"scalar", "clamp", "read"})
FREE_OPS = LAYOUT_OPS | SOURCE_OPS | SCALAR_OPS
_MAX_IDLE_STEPS = 4096  # how far a ragged inner loop is padded to fit a rectangular grid


class GridAxis(NamedTuple):
    loop: Eqn
    size: Int  # known outside the kernel, and at least the loop's trip count


def is_independent(eqn: Eqn) -> bool:
    """Whether `eqn` is a loop whose trips may run at once, as it stands."""
    return eqn.primitive is loop_p and bool(eqn.params["parallel"]) and not eqn.params["shared"]


def sole_loop(region: Region, carries: Sequence[Var]) -> Eqn | None:
    """The independent loop that does all the work of `region`, which is to update some of `carries`."""
    work = [eqn for eqn in region.eqns if eqn.primitive.name not in FREE_OPS]
    if len(work) != 1 or not is_independent(loop := work[0]):
        return None
    updated = dict(zip(loop.invars, loop.outvars))
    peeks = any(updated.keys() & eqn.invars for eqn in region.eqns if eqn is not loop)
    peeks |= bool(updated.keys() & loop.params["body"].uses.vars)
    own = len(updated) == len(loop.invars) and updated.keys() <= set(carries)
    return (
        loop if own and not peeks and [updated.get(var, var) for var in carries] == region.outvars else None
    )


def grid_axes(launch: Eqn) -> list[GridAxis]:
    axes: list[GridAxis] = []
    region, carries = launch.params["body"], launch.params["body"].invars
    while loop := sole_loop(region, carries):
        trips = loop.params["trips"]
        ragged = not symbols_of(trips) <= launch.uses.symbols
        if ragged and (trips := bounds(trips)[1]) > _MAX_IDLE_STEPS:
            break
        axes.append(GridAxis(loop, trips))
        region = loop.params["body"]
        carries = region.invars[1:]
    return axes


def loop_nest(loop: Eqn) -> list[Eqn]:
    """An independent loop, and those that do all its work, outermost first."""
    nest = [loop]
    while inner := sole_loop(nest[-1].params["body"], nest[-1].params["body"].invars[1:]):
        nest.append(inner)
    return nest
