"""A jaxpr as the emitter wants it: calls inlined, dead code dropped, and the uses of each value known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jtile.lowering.cpu.codegen.arithmetic import ELEMENTWISE
from jtile.lowering.pallas import tile_ops
from jtile.primitives import compat
from jtile.primitives.errors import UnsupportedError

# The primitives that only call a jaxpr, and the parameter that holds it.
_CALLS = {
    **dict.fromkeys(("jit", "checkpoint", "remat2"), "jaxpr"),
    **dict.fromkeys(("closed_call", "core_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}
_MEMORY_OPS = {
    tile_ops.LOAD: "tile.load",
    tile_ops.STORE: "tile.store",
    tile_ops.ACCUMULATE: "tile.accumulate",
    tile_ops.SCATTER: "tile.scatter_into",
}
FUSED = ELEMENTWISE | {"tile.map"}


@dataclass(eq=False)
class Name:
    """A value or a ref."""

    shape: tuple[int, ...]
    dtype: np.dtype
    is_ref: bool = False
    constant: np.ndarray | None = None
    users: list[Step | None] = field(default_factory=list)  # last first; None is the program's result
    is_shared: bool = False  # whether more than one loop nest would evaluate it


@dataclass(eq=False)
class Step:
    """An equation. `op` is its primitive's name, or `tile.…` for a tile op."""

    op: str
    inputs: list[Name]
    outputs: list[Name]
    params: dict[str, Any]
    written: list[Name]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.outputs[0].shape

    @property
    def dtype(self) -> np.dtype:
        return self.outputs[0].dtype


@dataclass
class Program:
    inputs: list[Name]
    steps: list[Step]
    outputs: list[Name]


def read_program(jaxpr: Any, takes_constants: bool = False) -> Program:
    """With `takes_constants`, the jaxpr's constants are the program's first inputs."""
    body = compat.open_jaxpr(jaxpr)[0]
    inputs = [_name(var.aval) for var in [*(body.constvars if takes_constants else ()), *body.invars]]
    steps: list[Step] = []
    outputs = _inline(jaxpr, inputs, steps.append)
    for name in outputs:
        name.users.append(None)
    live = []
    for step in reversed(steps):
        if step.written or not step.outputs or any(name.users for name in step.outputs):
            live.append(step)
            for name in step.inputs:
                name.users.append(step)
    _find_shared(live, inputs)
    return Program(inputs, live[::-1], outputs)


def _op_name(eqn: core.JaxprEqn) -> str:
    if eqn.primitive is tile_ops.bounded_p:
        return f"tile.{eqn.params['op'].op.name}"
    return (
        _MEMORY_OPS.get(eqn.params.get("name", ""), "jit")
        if eqn.primitive.name == "jit"
        else eqn.primitive.name
    )


def _name(aval: Any, constant: Any = None) -> Name:
    is_array = isinstance(getattr(aval, "inner_aval", aval), jax.core.ShapedArray)
    if not is_array or not isinstance(aval.dtype, np.dtype):
        raise UnsupportedError(
            f"the CPU back end takes arrays of numbers, not semaphores, keys or custom types such as {aval}"
        )
    value = None if constant is None else np.asarray(constant).astype(aval.dtype)
    return Name(tuple(aval.shape), aval.dtype, hasattr(aval, "inner_aval"), value)


def _inline(closed: Any, inputs: Sequence[Name], add: Callable[[Step], None]) -> list[Name]:
    jaxpr, constants = compat.open_jaxpr(closed)
    if len(inputs) == len(jaxpr.invars):
        inputs = [*(_name(var.aval, value) for var, value in zip(jaxpr.constvars, constants)), *inputs]
    names = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def find(atom: Any) -> Name:
        return _name(atom.aval, atom.val) if isinstance(atom, core.Literal) else names[atom]

    for eqn in jaxpr.eqns:
        op, operands = _op_name(eqn), list(map(find, eqn.invars))
        if op in _CALLS:
            results = _inline(eqn.params[_CALLS[op]], operands, add)
        else:
            results = [_name(var.aval) for var in eqn.outvars]
            add(Step(op, operands, results, eqn.params, list(map(find, compat.written_refs(eqn)))))
        names.update(zip(eqn.outvars, results, strict=True))
    return list(map(find, jaxpr.outvars))


def _find_shared(steps_last_first: Sequence[Step], inputs: Sequence[Name]) -> None:
    """Elementwise steps run in their user's nest. A shared value is taken to get a nest of its own."""
    nests: dict[Step | None, object] = {}

    def nest_of(name: Name) -> object:
        found = {nests.get(user, user) for user in name.users}
        name.is_shared = len(found) != 1 or name.users.count(None) > 1
        return name if name.is_shared else found.pop()

    for step in steps_last_first:
        own = [nest_of(name) for name in step.outputs]
        if step.op in FUSED and len(own) == 1:
            nests[step] = own[0]
    for name in inputs:
        nest_of(name)
