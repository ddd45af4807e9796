"""Ops on a whole batch at once, which is their operands' first axis.

A rule takes the op, the batch size, the operands, which of them have the batch, and the params.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jtile.primitives.ir import Eqn, Op, Var
from jtile.primitives.ops.shapes import broadcast_to, expand_dims, rearrange, reshape, swapaxes
from jtile.primitives.tensor import Tensor

Rule = Callable[..., list[Var]]


def stacked(var: Var, has_batch: bool, size: int) -> Var:
    """`var` with a batch of `size`."""
    return var if has_batch else broadcast_to(expand_dims(Tensor(var), 0), (size, *var.aval.shape)).ir


def can_batch(eqn: Eqn, varying: set[Any]) -> bool:
    """Whether the rule of an op holds for these operands."""
    name, x = eqn.primitive.name, eqn.invars[0].aval
    if name in ("transpose", "reshape"):  # an empty unit axis that is dropped would empty the batch
        return all(extent == 1 for extent, size in zip(x.valid, x.shape) if size == 1) and (x.size > 0)
    if name == "conv":
        return eqn.invars[1] not in varying and x.is_full
    return name not in ("fill", "gather") or eqn.invars[-1] not in varying


def _with_params(*, whole: bool = False, shared: int = 0, **changes: Callable[[Any, int], Any]) -> Rule:
    """The op itself, with `changes` to its params. Unless it needs operands `whole`, it broadcasts them.

    The last `shared` operands are single values that stay as they are.
    """

    def rule(op: Op, batch: int, operands: Sequence[Var], flags: Sequence[bool], **params: Any) -> list[Var]:
        count = len(operands) - shared
        lifted = [stacked(var, flag, batch if whole else 1) for var, flag in zip(operands[:count], flags)]
        changed = {name: change(params[name], batch) for name, change in changes.items()}
        return op.emit(*lifted, *operands[count:], **{**params, **changed})

    return rule


def _map(op: Op, batch: int, operands: Sequence[Var], flags: Sequence[bool], **params: Any) -> list[Var]:
    ndim = max(var.aval.ndim - flag for var, flag in zip(operands, flags))

    def aligned(var: Var, has_batch: bool) -> Var:
        if has_batch and var.aval.ndim == 1:
            return rearrange(Tensor(var), [0, *[None] * ndim]).ir
        return stacked(var, has_batch, 1) if var.aval.ndim else var

    return op.emit(*map(aligned, operands, flags), **params)


def _matmul(op: Op, batch: int, operands: Sequence[Var], flags: Sequence[bool], **params: Any) -> list[Var]:
    """Against a shared matrix the batch joins the rows, so that the matrix is read once."""
    a, b = (Tensor(stacked(var, flag, 1)) for var, flag in zip(operands, flags))
    if not flags[0] and b.shape[-1] == 1:
        turned = [swapaxes(Tensor(var), -1, -2).ir for var in reversed(operands)]
        return [swapaxes(Tensor(*_matmul(op, batch, turned, flags[::-1], **params)), -1, -2).ir]
    if not flags[1] and a.shape[-2] == a.type.valid[-2] == 1:
        return [swapaxes(Tensor(op(swapaxes(a, 0, -2).ir, b.ir, **params)), 0, -2).ir]
    return op.emit(a.ir, b.ir, **params)


def _conv(op: Op, batch: int, operands: Sequence[Var], flags: Sequence[bool], **params: Any) -> list[Var]:
    images = Tensor(operands[0])
    joined = reshape(images, (batch * images.shape[1], *images.shape[2:]))
    result = Tensor(op(joined.ir, operands[1], **params))
    return [reshape(result, (*images.shape[:2], *result.shape[1:])).ir]


def _next(axis: int | None, _: int = 0) -> int | None:
    return None if axis is None else axis + 1


def _longer(shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    return (size, *shape)


def _after(first: Any) -> Callable[[Any, int], Any]:
    return lambda items, _: (first, *items)


BATCH_RULES: dict[str, Rule] = {
    "map": _map,
    "matmul": _matmul,
    "conv": _conv,
    "view": _with_params(shape=_longer, offsets=_after(0), valid=_after(None)),
    "assemble": _with_params(whole=True, offsets=_after(0)),
    "fill": _with_params(shared=1),
    "transpose": _with_params(axes=lambda axes, _: (0, *map(_next, axes))),
    "reshape": _with_params(shape=_longer),
    "broadcast": _with_params(shape=_longer),
    "stride": _with_params(steps=_after(1)),
    "unpack": _with_params(),
    "reduce": _with_params(axes=lambda axes, _: tuple(map(_next, axes))),
    "scan": _with_params(axis=_next),
    "topk": _with_params(),
    "gather": _with_params(shared=1, axis=_next),
    "scatter": _with_params(whole=True, axis=_next),
}
