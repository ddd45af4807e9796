"""A small prover for inequalities, under the conditions known to hold at some point of a program."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Expr, Int, Symbol, bounds, fold, symbols_of

_STEPS = 200  # a proof gives up after this many, so it never dominates compile time
_FACTS_PER_PROOF = 2


@dataclasses.dataclass(frozen=True)
class Facts:
    """Expressions known to be non-negative."""

    known: tuple[Expr, ...] = ()

    def assuming(self, pred: Int, holds: bool = True) -> Facts:
        """These facts, and that `pred` is non-zero (or zero)."""
        truth = al.truth(pred)
        new = _consequences(al.sub(truth, 1) if holds else al.neg(truth))
        return Facts(tuple(dict.fromkeys((*self.known, *new))))

    def le(self, a: Int, b: Int) -> bool:
        """Whether `a <= b` can be proved."""
        return a == b or _Proof(self.known).nonnegative(al.sub(b, a), _FACTS_PER_PROOF)

    def equal(self, a: Int, b: Int) -> bool:
        return self.le(a, b) and self.le(b, a)

    @functools.lru_cache(maxsize=1 << 14)  # noqa: B019
    def reduce(self, x: Int) -> Int:
        """`x` without the comparisons, minima and maxima that these facts decide."""
        ops: dict[str, Any] = {
            **al.SIMPLIFY,
            "ge": lambda a, b: self._decided(al.ge(a, b), self.le(b, a), self.le(al.add(a, 1), b)),
            "eq": self._equality,
            "min": lambda *xs: al.extreme("min", xs, self.le),
            "max": lambda *xs: al.extreme("max", xs, self.le),
        }
        return fold(x, ops, {})

    def _equality(self, a: Int, b: Int) -> Int:
        test = al.eq(a, b)
        differ = self.le(al.add(a, 1), b) or self.le(al.add(b, 1), a) or al.neg(test) in self.known
        return self._decided(test, not differ and self.equal(a, b), differ)

    @staticmethod
    def _decided(test: Int, true: bool, false: bool) -> Int:
        if true:
            return 1
        return 0 if false else test


NOTHING = Facts()


def _consequences(x: Int) -> Iterator[Expr]:
    """Non-negative expressions that follow from `x >= 0`, itself included."""
    if not isinstance(x, Expr):
        return
    yield x
    terms, constant = al.linear(x)
    if len(terms) != 1:
        return
    [(atom, factor)] = terms.items()
    if atom.op == ("min" if factor > 0 else "max"):
        for arg in atom.args:
            yield from _consequences(al.add(al.mul(factor, arg), constant))
    elif atom.op in ("ge", "eq") and (constant < 0) != (factor + constant < 0):
        gap = atom.args[0]
        if constant < 0:  # the comparison holds
            yield from _consequences(gap)
            if atom.op == "eq":
                yield from _consequences(al.neg(gap))
        elif atom.op == "ge":
            yield from _consequences(al.sub(-1, gap))


class _Proof:
    """Removes one atom at a time, replacing it by whatever bounds it from the unfavourable side."""

    def __init__(self, known: tuple[Expr, ...]) -> None:
        self.known = known
        self.steps = _STEPS

    def nonnegative(self, x: Int, facts_left: int) -> bool:
        lo, hi = bounds(x)
        if lo >= 0 or hi < 0 or self.steps <= 0:
            return lo >= 0
        self.steps -= 1
        terms, _ = al.linear(x)
        remainders = [rest for fact in self.known for rest in _without(x, terms, fact)] if facts_left else []
        if any(bounds(rest)[0] >= 0 for rest in remainders):
            return True
        for atom in sorted(terms, key=functools.partial(_priority, terms), reverse=True):
            combine, cases = _cases(x, atom, terms[atom])
            if cases and combine(self.nonnegative(case, facts_left) for case in cases):
                return True
            if _splits_losslessly(atom, terms[atom]):
                break
        return any(self.nonnegative(rest, facts_left - 1) for rest in remainders)


def _priority(terms: al.Terms, atom: Expr) -> tuple:
    """Which atom to remove first: one that loses nothing, then a lone counter, and then the deepest."""
    is_counter = isinstance(atom, Symbol) and atom.limit is not None and terms[atom] < 0
    is_lone = is_counter and not any(atom in other.symbols for other in terms if other is not atom)
    return _splits_losslessly(atom, terms[atom]), is_lone, atom.order


def _splits_losslessly(atom: Expr, factor: int) -> bool:
    return atom.op == ("min" if factor > 0 else "max")


def _without(x: Int, terms: al.Terms, fact: Expr) -> Iterator[Int]:
    """`x` less the multiple of `fact` that cancels an atom they share."""
    if fact.symbols & symbols_of(x):
        for atom, factor in al.linear(fact)[0].items():
            if terms.get(atom, 0) * factor > 0:
                yield _tightened(al.sub(al.mul(abs(factor), x), al.mul(abs(terms[atom]), fact)), abs(factor))
                return


def _tightened(scaled: Int, scale: int) -> Int:
    # An integer x is non-negative as soon as scale*x exceeds -scale.
    return al.add(scaled, scale - 1)


def _cases(x: Int, atom: Expr, factor: int) -> tuple[Callable[[Any], bool], list[Int]]:
    """Expressions without `atom`, of which all or any being non-negative proves that `x` is."""
    rest = al.sub(x, al.mul(factor, atom))

    def replaced(*values: Int) -> list[Int]:
        return [al.add(rest, al.mul(factor, value)) for value in values]

    if atom.op in ("min", "max"):
        return all if _splits_losslessly(atom, factor) else any, replaced(*atom.args)
    if atom.op == "select":
        return all, replaced(*atom.args[1:])
    if atom.op in ("div", "mod") and isinstance(size := atom.args[1], int):
        numerator = atom.args[0]
        if atom.op == "mod":
            return all, replaced(al.sub(numerator, al.mul(size, al.div(numerator, size))))
        numerator = al.sub(numerator, size - 1) if factor > 0 else numerator
        common = math.gcd(size, factor)
        scaled = al.add(al.mul(size // common, rest), al.mul(factor // common, numerator))
        return all, [_tightened(scaled, size // common)]
    if isinstance(atom, Symbol) and atom.limit is not None and factor < 0:
        return all, replaced(al.sub(atom.limit, 1))
    return all, []
