"""Whether some ops give the same results when they run together, a tile at a time."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from jtile.lowering.tiling.dataflow import Dataflow
from jtile.lowering.tiling.problem import is_tileable, tiled_operands, writes_out, writes_to
from jtile.primitives.ir import Eqn, Var
from jtile.primitives.ops.windows import assemble_p
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.facts import NOTHING


def tiles_together(eqns: Sequence[Eqn], flow: Dataflow) -> bool:
    if not all(map(is_tileable, eqns)):
        return False
    inside, made = set(eqns), {var: eqn for eqn in eqns for var in eqn.outvars}
    loaded = [var for eqn in eqns for var, _ in tiled_operands(eqn)]
    # A tile cannot use what is whole only after the last tile, nor look past its own part of a value.
    if any(writes_out(made[var]) if var in made else flow.sources([var]) & inside for var in loaded):
        return False
    read = {flow.base(var) for var in loaded}
    return all(_writes_in_place(eqn, made, read, flow) for eqn in eqns if eqn.primitive is assemble_p)


def _writes_in_place(eqn: Eqn, made: Mapping[Var, Eqn], read: set[Var], flow: Dataflow) -> bool:
    """Whether tiles may do their parts of an `assemble` in any order, and with no copy of its target."""
    *earlier, _ = chain = writes_to(eqn.outvars[0], made)
    if chain[0].primitive is not assemble_p:
        return False
    target = chain[0].invars[0]
    unshared = all(flow.users[write.outvars[0]] == [after] for write, after in itertools.pairwise(chain))
    ready = target not in read and flow.sources([target]).isdisjoint(made.values())
    return ready and unshared and all(_are_apart(write, eqn) for write in earlier)


def _are_apart(a: Eqn, b: Eqn) -> bool:
    """Whether two assembles provably write separate windows."""
    return any(
        NOTHING.le(al.add(start, extent), after)
        for first, second in ((a, b), (b, a))
        for start, extent, after in zip(
            first.params["offsets"], first.invars[1].aval.valid, second.params["offsets"]
        )
    )
