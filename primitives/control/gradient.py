"""`gradient`: values that pass through unchanged, but whose derivative is a user's own rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jtile.primitives.errors import ShapeError
from jtile.primitives.ir import Eqn, Op, Region, Var, build_region
from jtile.primitives.rewriter import REGION_RULES, Rewriter
from jtile.primitives.types import TensorType, Type, is_float


def _infer_gradient(*types: Type, count: int, backward: Region, refusal: Exception | None) -> list[Type]:
    if not all(isinstance(type_, TensorType) and is_float(type_.dtype) for type_ in types):
        raise ShapeError(f"a gradient rule takes tensors of floats, but got {types}")
    wanted, given = (
        [(type(x), x.shape, x.dtype) for x in group]
        for group in (types[count:], [var.aval for var in backward.outvars])
    )
    if count > len(types) or (not refusal and given != wanted):
        raise ShapeError(
            f"a gradient rule for {types[count:]} gives {[var.aval for var in backward.outvars]}"
        )
    return list(types[:count])


# Gives its first `count` operands. Their cotangents go not to them but to `backward`, which turns them
# into those of the other operands. If the rule could not be traced, differentiating raises `refusal`.
gradient_p = Op("gradient", _infer_gradient, multiple_results=True)


def build_gradient(
    values: Sequence[Var],
    inputs: Sequence[Var],
    backward: Callable[..., Sequence[Var]],
    refusal: Exception | None = None,
) -> list[Var]:
    """`values`, with the rule that `backward(*cotangents)` gives the cotangents of `inputs`."""
    rule = build_region([var.aval.replace(weak=False) for var in values], backward)
    return gradient_p(*values, *inputs, count=len(values), backward=rule, refusal=refusal)


def rule_of(eqn: Eqn) -> tuple[Region, list[Var]]:
    """The backward region of a `gradient` that is being differentiated, and the operands that it serves."""
    if eqn.params["refusal"]:
        raise eqn.params["refusal"]
    return eqn.params["backward"], eqn.invars[eqn.params["count"] :]


def _rewrite_gradient(
    rewriter: Rewriter, operands: Sequence[Var], *, count: int, backward: Region, refusal: Exception | None
) -> list[Var]:
    return build_gradient(
        operands[:count], operands[count:], lambda *args: rewriter.inline(backward, *args), refusal
    )


REGION_RULES[gradient_p] = _rewrite_gradient
