"""Batching: one program that does the work of another for each element of a leading axis.

Work that all elements share is done once. Ops whose boxes are the same for every element take the
batch as one more axis where that pays. The rest becomes the body of a parallel loop over the elements,
which reads its operands and writes its results in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jtile.lowering.buffers import origins
from jtile.lowering.grid import FREE_OPS
from jtile.lowering.passes.accesses import Opaque, follow
from jtile.lowering.passes.ranks import expand_variants
from jtile.lowering.transforms.batching_rules import BATCH_RULES, can_batch, stacked
from jtile.lowering.transforms.boxes import part, placed
from jtile.lowering.transforms.programs import Flags, build_program, cached
from jtile.primitives.control.gradient import build_gradient, gradient_p
from jtile.primitives.control.loop import build_loop
from jtile.primitives.ir import Eqn, Region, Var, type_symbols
from jtile.primitives.ops.creation import constant, full_p
from jtile.primitives.ops.shapes import moveaxis, rearrange
from jtile.primitives.ops.windows import assemble_p, read_p, view_p
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.scalars.expr import Int
from jtile.primitives.scalars.scalar import scalar_p
from jtile.primitives.tensor import Tensor
from jtile.primitives.types import ScalarType, TensorType, Type

Axes = tuple[int | None, ...]


@cached
def batch_program(program: Region, size: int, axes: Axes) -> tuple[Region, Flags]:
    """`program` on parameters with a batch at `axes`, and which results have one, as their first axis."""
    program = _OwnConstants().run(expand_variants(program))
    batched = [var for var, axis in zip(program.invars, axes) if axis is not None]
    front, rest, back, varying = _split(program, batched)
    looped = {var for eqn in rest for var in eqn.outvars}

    def body(*params: Var) -> list[Var]:
        outer = _Batcher(size, program.scalar_params, varying)
        for var, param, axis in zip(program.invars, params, axes):
            if axis is None:
                outer.inline(Region([var], [], []), param)
            else:
                outer.vars[var] = moveaxis(Tensor(param), axis, 0).ir
        outer.emit_all(front)
        if rest:
            results = [var for var in Region([], program.outvars, back).uses.vars if var in looped]
            outer.vars.update(zip(results, _over_elements(outer, batched, rest, results)))
        outer.emit_all(back)
        return [outer.var(var) for var in program.outvars]

    types = [
        var.aval if axis is None else _batched_type(var.aval, size, axis)
        for var, axis in zip(program.invars, axes)
    ]
    return build_program(types, body), tuple(var in varying for var in program.outvars)


def _batched_type(type_: Type, size: int, axis: int) -> TensorType:
    shape = (*type_.shape[:axis], size, *type_.shape[axis:])
    return TensorType(shape, type_.dtype, shape, getattr(type_, "weak", False))


def _split(program: Region, batched: Sequence[Var]) -> tuple[list[Eqn], list[Eqn], list[Eqn], set[Any]]:
    """The equations before the loop over elements, inside it and after it, and all that varies by element.

    Only gradient rules on the program's results come after it, so that the loop's results stay residuals.
    """
    used = {var for eqn in program.eqns for var in eqn.uses.vars}
    rules = {eqn for eqn in program.eqns if eqn.primitive is gradient_p and _is_closed(eqn, program)}

    def split(ops: Any) -> tuple[list[Eqn], list[Eqn], list[Eqn], set[Any]]:
        front, rest, back = [], [], []
        inside: set[Any] = set(type_symbols([var for var in batched if isinstance(var.aval, ScalarType)]))
        varying: set[Any] = {*batched, *inside}
        for eqn in program.eqns:
            needs = {*eqn.uses.vars, *eqn.uses.symbols}
            if needs & varying:
                varying.update(eqn.outvars, eqn.binds)
                if eqn in rules and used.isdisjoint(eqn.outvars):
                    back.append(eqn)
                    continue
                whole = eqn in rules or (eqn.primitive.name in ops and can_batch(eqn, varying))
                if needs & inside or not whole:
                    inside.update(eqn.outvars, eqn.binds)
                    rest.append(eqn)
                    continue
            front.append(eqn)
        return front, rest, back, varying

    front, rest, _, varying = parts = split(BATCH_RULES)
    shares_weights = any(
        eqn.primitive.unit == "cube" and len({var in varying for var in eqn.invars}) == 2 for eqn in front
    )
    return parts if not rest or shares_weights else split(BATCH_RULES.keys() & FREE_OPS)


def _is_closed(eqn: Eqn, program: Region) -> bool:
    """Whether `eqn` needs only whole tensors and the program's scalars, and so can be a program itself."""
    whole = all(isinstance(var.aval, TensorType) and var.aval.is_full for var in eqn.uses.vars)
    return whole and eqn.uses.symbols <= type_symbols(program.scalar_params)


class _OwnConstants(Rewriter):
    """Gives each use of a constant a constant of its own, so that each can become a result's memory."""

    def __init__(self) -> None:
        super().__init__()
        self.constants: dict[Var, Eqn] = {}

    def rewrite(self, eqn: Eqn) -> Sequence[Var]:
        if eqn.primitive is full_p:
            self.constants[eqn.outvars[0]] = eqn
        made = self.constants
        return self.copy(
            eqn, [self.copy(made[var])[0] if var in made else self.var(var) for var in eqn.invars]
        )


def _has_batch(old: Var, new: Var) -> bool:
    return len(new.aval.shape) > len(old.aval.shape)


class _Batcher(Rewriter):
    """Emits equations with the batch as a leading axis of whichever operands have one."""

    def __init__(self, size: int, scalars: Sequence[Var], varying: set[Any]) -> None:
        super().__init__()
        self.size, self.scalars, self.varying = size, scalars, varying

    def with_batch(self, var: Var, new: Var) -> Var:
        return stacked(new, _has_batch(var, new), self.size)

    def _gradient(self, eqn: Eqn) -> Sequence[Var]:
        """A user's rule, batched as a program of its own."""
        rule, count = eqn.params["backward"], eqn.params["count"]
        outer = [*self.scalars, *rule.uses.vars]
        axes = [0 if _has_batch(var, self.var(var)) else None for var in outer]
        closed = Region([*outer, *rule.invars], rule.outvars, rule.eqns)
        batched, _ = batch_program(closed, self.size, (*axes, *[0] * count))

        def backward(*cotangents: Var) -> list[Var]:
            gradients = Rewriter().inline(batched, *map(self.var, outer), *cotangents)
            return list(map(self.with_batch, rule.outvars, gradients))

        operands = list(map(self.with_batch, eqn.invars, self.operands(eqn)))
        return build_gradient(operands[:count], operands[count:], backward, eqn.params["refusal"])

    def rewrite(self, eqn: Eqn) -> Sequence[Var]:
        if eqn.primitive is gradient_p and eqn.outvars[0] in self.varying:
            return self._gradient(eqn)
        operands = self.operands(eqn)
        flags = list(map(_has_batch, eqn.invars, operands))
        if not any(flags):
            return self.copy(eqn)
        return BATCH_RULES[eqn.primitive.name](eqn.primitive, self.size, operands, flags, **self.params(eqn))


def _over_elements(outer: _Batcher, batched: Sequence[Var], eqns: list[Eqn], results: list[Var]) -> list[Var]:
    region, made = Region([], results, eqns), {var for eqn in eqns for var in eqn.outvars}
    in_place = {
        index: origin
        for index, origin in enumerate(origins(eqns, results))
        if origin not in made and _is_windowed(region, origin, index)
    }

    def start(index: int, var: Var) -> Var:
        if index not in in_place:
            return constant(0, var.aval.dtype, (outer.size, *var.aval.shape))
        return outer.with_batch(var, outer.var(in_place[index]))

    def element(index: Int, *buffers: Var) -> list[Var]:
        inner = _Element(outer, index)
        for var in batched:
            if isinstance(var.aval, ScalarType):
                value = read_p(outer.var(var), indices=(index,), default=0).aval.expr
                inner.inline(Region([var], [], []), scalar_p(expr=value, dtype=var.aval.dtype))
        for place, origin in in_place.items():
            inner.vars[origin] = buffers[place]
        inner.emit_all(eqns)
        return [
            inner.vars[var] if place in in_place else inner.stored(buffer, inner.var(var))
            for place, (var, buffer) in enumerate(zip(results, buffers))
        ]

    init = [start(index, var) for index, var in enumerate(results)]
    return build_loop(outer.size, init, element, name="vmap")


def _is_windowed(region: Region, origin: Var, index: int) -> bool:
    """Whether `origin` becomes a result by way of windows alone, all in one memory."""
    accesses: list[Any] = []
    try:
        return follow(region, origin, accesses) == [index] and all(one.kind != "sum" for one in accesses)
    except Opaque:
        return False


class _Element(Rewriter):
    """Emits equations for one element. A variable may still stand for its whole batch."""

    def __init__(self, outer: Rewriter, index: Int) -> None:
        super().__init__()
        self.vars.update(outer.vars)
        for symbol, value in outer.symbols.items():
            self.set_symbol(symbol, value)
        self.index = index
        self.inputs = set(outer.vars.values())

    def var(self, var: Var) -> Var:
        """An element of an input. The results' memory stays whole, and is met only by windows and carries."""
        new = super().var(var)
        if new in self.inputs and _has_batch(var, new):
            return self._window(new, var.aval.shape, (0,) * var.aval.ndim, (None,) * var.aval.ndim)
        return new

    def rewrite(self, eqn: Eqn) -> Sequence[Var]:
        if eqn.primitive not in (view_p, read_p, assemble_p):
            return self.copy(eqn)
        source, params = super().var(eqn.invars[0]), self.params(eqn)
        if not _has_batch(eqn.invars[0], source) or (eqn.primitive is assemble_p and source in self.inputs):
            return self.copy(eqn)
        if eqn.primitive is view_p:
            return [self._window(source, **params)]
        if eqn.primitive is read_p:
            return self.copy(eqn, [source], indices=(self.index, *params["indices"]))
        return [self.stored(source, self.var(eqn.invars[1]), **params)]

    def _window(self, batch: Var, shape: Any, offsets: Any, valid: Any) -> Var:
        seen = part(Tensor(batch), (1, *shape), (self.index, *offsets), (None, *valid))
        return rearrange(seen, range(1, seen.ndim)).ir

    def stored(self, batch: Var, src: Var, offsets: Any = None, add: bool = False) -> Var:
        if isinstance(src.aval, ScalarType):
            src = full_p(shape=(), dtype=batch.aval.dtype, value=src.aval.expr, weak=False)
        at = (self.index, *(offsets or [0] * src.aval.ndim))
        return placed(Tensor(batch), Tensor(stacked(src, False, 1)), at, add).ir
