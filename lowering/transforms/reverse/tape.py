"""Running a loop's trips last to first, each with the carries that it had.

A span of trips is run forward onto a tape and then backward from it. A loop that may outgrow one tape
is cut into such spans, whose starts are found again from a logarithmic number of checkpoints.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jtile.lowering.passes.dead_code import remove_dead_code
from jtile.lowering.transforms.boxes import part, placed
from jtile.lowering.transforms.programs import needed_params
from jtile.lowering.transforms.reverse.journal import Patch, patches, versions
from jtile.primitives.control.cond import build_cond
from jtile.primitives.control.loop import build_loop, counter_of
from jtile.primitives.ir import Eqn, Region, Var, current_scope
from jtile.primitives.ops.creation import empty_p, full_p
from jtile.primitives.ops.shapes import rearrange
from jtile.primitives.ops.windows import read_p
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Expr, Int, bounds
from jtile.primitives.scalars.scalar import clamp_p, index_var, narrowed, scalar_p
from jtile.primitives.tensor import Tensor
from jtile.primitives.types import ScalarType, TensorType, Type

TAPE_BYTES = 1 << 20  # a tape may take this much, or twice the largest tensor that its loop touches
LEAST_SPAN = 1024  # of unbounded loops, which otherwise get as many trips as their longest axis

_INT64 = np.dtype(np.int64)


def run_backward(loop: Eqn, both: Region, cotangents: Sequence[Var]) -> list[Var]:
    """Pulls `cotangents` back through `loop`. `both` is its body, with the cotangents as further carries."""
    reversal, trips = _Reversal(loop, both), loop.params["trips"]
    most = max(bounds(trips)[1], 1)
    touched = [var.aval for var in loop.uses.vars if isinstance(var.aval, TensorType)]
    budget = max(TAPE_BYTES, *(2 * type_.nbytes for type_ in touched))
    longest = max([LEAST_SPAN, *(size for type_ in touched for size in type_.shape)])
    length = max(min(budget // max(reversal.trip_bytes, 1), longest), 1)
    if most > length and most * reversal.trip_bytes > budget:
        return _checkpointed(reversal, length, (-(-most // length) - 1).bit_length(), cotangents)
    # One tape holds it all, so the forward loop that is already there can fill it.
    eqns, start = current_scope().eqns, len(current_scope().eqns)
    tapes = reversal.record(0, trips, most, loop.invars)[len(loop.invars) :]
    *setup, recording = eqns[start:]
    del eqns[start:]
    place = eqns.index(loop)
    eqns[place : place + 1] = [*setup, recording.replaced(recording.invars, [*loop.outvars, *tapes])]
    return reversal.rewind(0, trips, most, [*loop.outvars, *tapes], cotangents)


def _checkpointed(reversal: _Reversal, length: int, levels: int, cotangents: Sequence[Var]) -> list[Var]:
    """The start of span `s` is kept in the slot that counts the trailing zeros of `s` in binary."""
    loop, split = reversal.loop, len(cotangents)
    trips, types = loop.params["trips"], [var.aval for var in loop.invars]
    spans = al.cdiv(trips, length)

    def divides(span: Int) -> list[Int]:
        return [al.eq(al.mod(span, 2 << level), 0) for level in range(levels)]

    def advance(span: Int, *state: Var) -> list[Var]:
        carries = build_loop(
            length,
            state[: len(types)],
            lambda n, *args: Rewriter().inline(
                loop.params["body"], reversal.counter(al.add(al.mul(span, length), n)), *args
            ),
        )
        slot = _named(al.add(*divides(al.add(span, 1))))
        return [*carries, *(_stored(table, slot, var) for table, var in zip(state[len(types) :], carries))]

    def back(turn: Int, *state: Var) -> list[Var]:
        span = _named(al.maximum(al.sub(al.sub(spans, 1), turn), 0))
        # The next span's number without its lowest bit names the latest checkpoint that is still there.
        lowest = al.add(1, *(al.mul(1 << level, bit) for level, bit in enumerate(divides(al.add(span, 1)))))
        start = _named(al.maximum(al.select(turn, al.sub(al.add(span, 1), lowest), 0), 0))
        slot, kept = _named(al.add(*divides(start))), state[split:]
        # Filled here, the tables stay within one kernel, where slots that go unused cost nothing.
        tables = build_cond(
            turn, lambda: kept, lambda: [_stored(x, levels, y) for x, y in zip(kept, loop.invars)]
        )
        carries = [_loaded(table, slot, type_) for table, type_ in zip(tables, types)]
        moved = build_loop(
            al.sub(span, start), [*carries, *tables], lambda n, *args: advance(al.add(start, n), *args)
        )
        first = al.mul(span, length)
        count = _named(al.clamp(al.sub(trips, first), 0, length))
        ended = reversal.record(first, count, length, moved[: len(types)])
        return [*reversal.rewind(first, count, length, ended, state[:split]), *moved[len(types) :]]

    tables = [_table(levels + 1, type_) for type_ in types]
    return build_loop(spans, [*cotangents, *tables], back, parallel=False, reason="checkpoints")[:split]


class _Reversal:
    """The tape holds the carries that the backward trip needs: a copy, or the patches that undo a trip."""

    def __init__(self, loop: Eqn, both: Region) -> None:
        self.loop, self.count = loop, len(loop.invars)
        needed = needed_params(both, both.outvars[self.count :])[1 : 1 + self.count]
        journals = {index: patches(loop, index) for index in range(self.count) if needed[index]}
        self.copied = [index for index, found in journals.items() if found is None]
        self.undone = {index: found for index, found in journals.items() if found is not None}
        self.patches = [patch for found in self.undone.values() for patch in found]
        self.types: list[Type] = [loop.invars[index].aval for index in self.copied]
        for patch in self.patches:
            self.types += [TensorType(patch.shape, patch.source.aval.dtype, patch.shape)]
            self.types += [ScalarType(0, _INT64)] * len(patch.shape)
        self.trip_bytes = sum(getattr(type_, "nbytes", 8) for type_ in self.types)
        # The backward trip may repeat some writes, so it also gives each undone carry as it left it.
        pruned = remove_dead_code(Region(both.invars, both.outvars[self.count :], both.eqns))
        params = [both.invars[1 + index] for index in self.undone]
        left = [[param, *(after for *_, after in versions(pruned.eqns, param))][-1] for param in params]
        self.backward = Region(both.invars, [*pruned.outvars, *left], pruned.eqns)

    def counter(self, trip: Int) -> Var:
        """`trip`, with all that was known about the counter when the body was traced."""
        traced = counter_of(self.loop.params["body"])
        return index_var(clamp_p(expr=al.clamp(trip, 0, traced.hi), limit=traced.limit).aval.expr)

    def record(self, first: Int, count: Int, most: int, carries: Sequence[Var]) -> list[Var]:
        """Runs `count` trips, at most `most`, from trip `first`. Gives the last carries and the tapes."""

        def trip(slot: Int, *state: Var) -> list[Var]:
            carries, tapes, recorder = state[: self.count], state[self.count :], _Recorder(self.patches)
            copies = [_stored(tape, slot, carries[index]) for tape, index in zip(tapes, self.copied)]
            results = recorder.inline(self.loop.params["body"], self.counter(al.add(first, slot)), *carries)
            entries = [entry for patch in self.patches for entry in recorder.entries[patch]]
            return [
                *results,
                *copies,
                *(_stored(tape, slot, x) for tape, x in zip(tapes[len(copies) :], entries)),
            ]

        return build_loop(count, [*carries, *(_table(most, type_) for type_ in self.types)], trip)

    def rewind(
        self, first: Int, count: Int, most: int, ended: Sequence[Var], cotangents: Sequence[Var]
    ) -> list[Var]:
        """Pulls `cotangents` back through the trips for which `record` gave `ended`."""
        tapes, split = ended[self.count :], len(cotangents)

        def trip(turn: Int, *state: Var) -> list[Var]:
            slot = _named(al.clamp(al.sub(al.sub(count, 1), turn), 0, most - 1))
            entries = iter([_loaded(tape, slot, type_) for tape, type_ in zip(tapes, self.types)])
            known = {index: next(entries) for index in self.copied}
            journals = [
                [[next(entries) for _ in range(1 + len(patch.shape))] for patch in found]
                for found in self.undone.values()
            ]
            restored = list(map(_undone, state[split:], journals))
            known.update(zip(self.undone, restored))
            carries = [known.get(index, var) for index, var in enumerate(self.loop.invars)]
            results = Rewriter().inline(
                self.backward, self.counter(al.add(first, slot)), *carries, *state[:split]
            )
            left = zip(results[split:], restored, journals)
            return [
                *results[:split],
                *(var if var is start else _undone(var, journal) for var, start, journal in left),
            ]

        return build_loop(count, [*cotangents, *(ended[index] for index in self.undone)], trip)[:split]


class _Recorder(Rewriter):
    """Takes each patch, and its offsets, just before it is overwritten."""

    def __init__(self, wanted: Sequence[Patch]) -> None:
        super().__init__()
        self.entries: dict[Patch, list[Var]] = {patch: [] for patch in wanted}

    def rewrite(self, eqn: Eqn) -> Sequence[Var]:
        for patch in (patch for patch in self.entries if patch.eqn is eqn):
            offsets = self.ints(patch.offsets)
            old = part(Tensor(self.var(patch.source)), patch.shape, offsets)
            self.entries[patch] = [old.ir, *map(index_var, offsets)]
        return self.copy(eqn)


def _undone(carry: Var, journal: Sequence[Sequence[Var]]) -> Var:
    for old, *offsets in reversed(journal):
        carry = placed(Tensor(carry), Tensor(old), [narrowed(var.aval.expr) for var in offsets]).ir
    return carry


def _named(x: Int) -> Int:
    """`x` as a symbol, so that later proofs need not look into the schedule's arithmetic."""
    return clamp_p(expr=x).aval.expr if isinstance(x, Expr) and x.args else x


def _table(slots: int, type_: Type) -> Var:
    box = () if isinstance(type_, ScalarType) else type_.valid
    return empty_p(shape=(slots, *type_.shape), dtype=type_.dtype, valid=(slots, *box))


def _stored(table: Var, slot: Int, var: Var) -> Var:
    if isinstance(var.aval, ScalarType):
        var = full_p(shape=(), dtype=table.aval.dtype, value=var.aval.expr, weak=False)
    ndim = var.aval.ndim
    return placed(Tensor(table), rearrange(Tensor(var), [None, *range(ndim)]), [slot, *[0] * ndim]).ir


def _loaded(table: Var, slot: Int, type_: Type) -> Var:
    if isinstance(type_, ScalarType):
        return scalar_p(expr=read_p(table, indices=(slot,), default=0).aval.expr, dtype=type_.dtype)
    entry = part(Tensor(table), (1, *type_.shape), [slot, *[0] * type_.ndim])
    return rearrange(entry, range(1, entry.ndim)).ir
