"""Finds the carries that are a running maximum or minimum, and the sums that are scaled by one.

Runs of trips can compute these apart and merge them. A `SoftmaxState` is such a peak with two scaled sums.
Each value that depends on the carries gets a role, and an op that fits no rule below ends the search.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from jtile.lowering.buffers import carry_params
from jtile.primitives.control.cond import cond_p
from jtile.primitives.control.loop import loop_p
from jtile.primitives.ir import Eqn, Region, Var
from jtile.primitives.types import TensorType


class Peak(NamedTuple):
    carry: int
    kind: str  # "max" or "min"
    sums: tuple[int, ...]  # the carries that hold a sum times exp(-peak)


class _Role(NamedTuple):
    name: str
    peak: Var  # the value of the peak that it is relative to
    other: Var | int | None = None  # a sum's carry, or the earlier peak of a gap or a decay


class _Unfit(Exception):
    """An op or a region treats the carries in some other way."""


def running_peaks(loop: Eqn) -> list[Peak]:
    body, carries = loop.params["body"], carry_params(loop)
    labels, peaks = {eqn.label for eqn in body.walk()}, []
    for kind in (kind for kind in ("max", "min") if f"{kind}imum" in labels):
        for index, var in enumerate(carries):
            reached = {var}
            for eqn in body.eqns:
                reached.update(() if reached.isdisjoint(eqn.uses.vars) else eqn.outvars)
            sums = tuple(n for n, result in enumerate(body.outvars) if n != index and result in reached)
            if isinstance(var.aval, TensorType) and (
                not sums or (kind == "max" and var.aval.shape[-1:] == (1,))
            ):
                start = {index: _Role("peak", var), **{n: _Role("sum", var, n) for n in sums}}
                with contextlib.suppress(_Unfit):
                    _through_loop(loop, start, kind)
                    peaks += [Peak(index, kind, sums)] * (body.outvars[index] is not var)
    return peaks


def peak_carries(loop: Eqn) -> set[int]:
    return {index for peak in running_peaks(loop) for index in (peak.carry, *peak.sums)}


def _through_loop(loop: Eqn, start: dict[int, _Role], kind: str) -> None:
    carries = carry_params(loop)
    roles = {carries[n]: role for n, role in _state(start, carries).items()}
    if _state(_through(loop.params["body"], roles, kind), carries) != _state(start, carries):
        raise _Unfit


def _state(roles: dict[int, _Role], variables: Sequence[Var]) -> dict[int, _Role]:
    """A peak and its sums, as they cross the edge of a region into `variables`."""
    peaks = [n for n, role in roles.items() if role.name == "peak"]
    if len(peaks) != 1 or any(
        x.name not in ("peak", "sum") or x.peak is not roles[peaks[0]].peak for x in roles.values()
    ):
        raise _Unfit
    return {n: role._replace(peak=variables[peaks[0]]) for n, role in roles.items()}


def _through(region: Region, roles: dict[Var, _Role], kind: str) -> dict[int, _Role]:
    """The roles of the results of `region`, by position."""
    for eqn in (eqn for eqn in region.eqns if not roles.keys().isdisjoint(eqn.uses.vars)):
        if eqn.primitive is cond_p:
            ends, others = (_state(_through(branch, roles, kind), eqn.outvars) for branch in eqn.regions)
            if ends != others:
                raise _Unfit
        elif eqn.primitive is loop_p and roles.keys().isdisjoint(eqn.params["body"].uses.vars):
            start = {n: roles[var] for n, var in enumerate(eqn.invars) if var in roles}
            _through_loop(eqn, start, kind)
            ends = _state(start, eqn.outvars)
        else:
            ends = {0: _role(eqn, [roles.get(var) for var in eqn.invars], kind)}
        roles.update({eqn.outvars[n]: role for n, role in ends.items()})
    return {n: roles[var] for n, var in enumerate(region.outvars) if var in roles}


def _role(eqn: Eqn, operands: list[_Role | None], kind: str) -> _Role:
    if eqn.regions or len(eqn.outvars) != 1 or ("fn" in eqn.params and eqn.params["fn"].options is None):
        raise _Unfit  # a user's own function may have any name
    result = eqn.outvars[0]
    if eqn.label in ("add", "multiply", "maximum", "minimum"):
        operands = sorted(operands, key=lambda role: role.name if role else "~")
    match eqn.label, *operands:
        case label, _Role("peak", peak), None if (
            label == f"{kind}imum" and result.aval.shape == peak.aval.shape
        ):
            return _Role("peak", result)
        case "shift", _Role("peak", peak):
            return _Role("shift", peak)
        case "subtract", None, _Role("shift", peak):
            return _Role("score", peak)
        case "subtract", _Role("peak", earlier), _Role("shift", peak):
            return _Role("gap", peak, earlier)
        case "exp", _Role("score" | "gap" as name, peak, earlier):
            return _Role("term" if name == "score" else "decay", peak, earlier)
        case "multiply", _Role("decay", peak, earlier), _Role("sum", own, carry) if own is earlier:
            return _Role("sum", peak, carry)
        case "add", _Role("sum", peak) as total, _Role("term", own) if own is peak:
            return total
        case ("astype", _Role("term") as term) | ("unless_empty", None, _Role("term") as term):
            return term
        case "matmul" | "multiply", _Role("term") as term, None:
            return term
        case "sum", _Role("term") as term if eqn.params["axes"] == (result.aval.ndim - 1,):
            return term
    raise _Unfit
