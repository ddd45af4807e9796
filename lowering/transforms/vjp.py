"""Reverse-mode derivatives of whole programs. The rules are in `reverse`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from jtile.lowering.transforms.boxes import cast
from jtile.lowering.transforms.programs import Flags, build_program, cached, types_of
from jtile.lowering.transforms.residuals import Linearisation, reusing
from jtile.lowering.transforms.reverse.rules import RULES
from jtile.lowering.transforms.reverse.sweep import Sweep
from jtile.primitives.ir import Region, Var
from jtile.primitives.rewriter import Rewriter


@cached
def vjp_program(linear: Linearisation, given: Flags, wanted: Flags) -> Region:
    """From the cotangents of the results that are `given`, those of the parameters that are `wanted`."""
    program, known, forward = linear.program, linear.known_types, Rewriter()

    def body(*params: Var) -> Sequence[Var]:
        args, cotangents = params[: len(program.invars)], iter(params[len(known) :])
        inputs = list(itertools.compress(args, wanted))
        sweep = Sweep(RULES, set(inputs))
        sweep.through(program, args, [next(cotangents) if flag else None for flag in given], forward)
        return [cast(sweep.total(var), var.aval.dtype).ir for var in inputs]

    return reusing(build_program([*known, *types_of(program.outvars, given)], body), linear, forward.vars)
