"""The passes, in order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from jtile.lowering.passes.atomics import share_atomically
from jtile.lowering.passes.cover import skip_covered_init
from jtile.lowering.passes.gradient_rules import drop_gradient_rules
from jtile.lowering.passes.in_place import protect_buffers
from jtile.lowering.passes.long_products import XLA_CHUNK, chunk_long_products
from jtile.lowering.passes.lookahead import look_ahead
from jtile.lowering.passes.parallel import mark_parallel_loops
from jtile.lowering.passes.paths import specialise_paths
from jtile.lowering.passes.ranks import expand_variants, unroll
from jtile.lowering.passes.simplify import simplify
from jtile.lowering.schedule.calls import share_repeats
from jtile.lowering.schedule.scatters import schedule_scatters
from jtile.lowering.schedule.strips import cut_into_strips
from jtile.lowering.tiling.blocking import block_for_cache
from jtile.lowering.tiling.launches import form_launches
from jtile.lowering.tiling.model import CostModel
from jtile.primitives.control.call import Callee
from jtile.primitives.ir import Region

Pass = Callable[[Region], Region]


def passes(model: CostModel | None, name: str) -> list[tuple[str, Pass]]:
    """The passes for a target's cost model. The reference back end has none, and needs few of them."""
    meaning: list[tuple[str, Pass]] = [("variants", expand_variants)]
    if model is None:
        return [*meaning, ("long products", functools.partial(chunk_long_products, chunk=XLA_CHUNK))]

    def callee(body: Region, number: int) -> Callee:
        *_, (_, lowered) = stages(body, model, own_name := f"{name}_repeat{number + 1}")
        return Callee(own_name, lowered)

    specialising: list[tuple[str, Pass]] = [
        ("ranks", unroll),
        ("lookahead", functools.partial(look_ahead, most_bytes=model.prefetch_bytes)),
        ("paths", specialise_paths),
    ]
    return [
        *meaning,
        ("calls", functools.partial(share_repeats, model=model, compile_=callee)),
        ("simplify", simplify),
        ("strips", functools.partial(cut_into_strips, workers=model.workers)),
        ("scatters", functools.partial(schedule_scatters, model=model)),
        ("parallel", mark_parallel_loops),
        ("cover", skip_covered_init),
        *(
            [("atomics", functools.partial(share_atomically, types=model.atomic_types))]
            if model.atomic_types
            else ()
        ),
        ("tile", functools.partial(form_launches, model=model, name=name)),
        ("block", functools.partial(block_for_cache, model=model)),
        ("long products", functools.partial(chunk_long_products, chunk=model.product_chunk)),
        ("simplify tiles", simplify),
        *(specialising if model.specialises else ()),
        ("in place", protect_buffers),
    ]


def stages(program: Region, model: CostModel | None, name: str) -> Iterator[tuple[str, Region]]:
    """The program as traced, and after each pass."""
    yield "trace", (program := drop_gradient_rules(program))
    for title, run in passes(model, name):
        program = run(program)
        assert not program.uses.vars and not program.uses.symbols, (
            f"the {title} pass left {program.uses} unbound"
        )
        yield title, program
