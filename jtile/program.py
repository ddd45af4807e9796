"""`Program`: a traced kernel, which can be printed, called, saved and loaded."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jtile import saving
from jtile.arguments import Parameter, matching_leaves, require_argument
from jtile.call import Call
from jtile.lowering.backends import require_backend
from jtile.lowering.checker import raise_failed_check
from jtile.primitives.checks import has_checks
from jtile.primitives.errors import ArgumentError, DTypeError, ShapeError
from jtile.primitives.ir import Region
from jtile.primitives.program import Traced
from jtile.primitives.scalars.integers import fits
from jtile.primitives.signatures import naming_arguments
from jtile.primitives.tensor import array_type
from jtile.primitives.types import Type
from jtile.reports.explanation import Explanation


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A kernel for one set of array shapes and static arguments. `kernel.trace` makes it."""

    name: str
    parameters: tuple[Parameter, ...]
    traced: Traced
    x64: bool  # whether JAX had 64-bit types on when it was traced
    backend: str = "auto"
    check: bool = False

    @property
    def jaxpr(self) -> Region:
        return self.traced.program

    @naming_arguments
    def with_options(self, *, backend: str) -> Program:
        """The same program on another back end."""
        return dataclasses.replace(self, backend=require_backend(backend))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.x64 and not jax.config.jax_enable_x64:
            raise DTypeError(
                f"{self.name} was traced with 64-bit types; call it under `jax.enable_x64(True)`"
            )
        try:
            results = self.run_flat(*self.operands(*args, **kwargs))
            return jax.block_until_ready(results) if self.check else results
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            raise_failed_check(error)
            raise

    def operands(self, *args: Any, **kwargs: Any) -> list[Any]:
        """The arrays that the jaxpr takes for these arguments."""
        leaves = matching_leaves(self.name, self.parameters, args, kwargs)
        arrays = [_as_operand(*leaf, var.aval) for leaf, var in zip(leaves, self.jaxpr.invars)]
        return [*arrays, *self.traced.captured]

    def run_flat(self, *operands: Any) -> Any:
        results = Call(self.jaxpr, self.backend, self.name, self.check)(*operands)
        return jax.tree.unflatten(self.traced.results, results)

    @naming_arguments
    def explain(self, platform: str | None = None) -> Explanation:
        """The compiler's plan, on `platform` ("cpu" or "cuda") or else where the back end would run."""
        with jax.enable_x64(self.x64):
            return Explanation(self.jaxpr, self.traced.names, self.name, self.backend, platform)

    def to_json(self) -> str:
        """The program and the arrays that it closes over, as versioned JSON that holds no code."""
        return saving.to_json(self.name, self.parameters, self.traced, self.x64)

    @staticmethod
    @naming_arguments
    def from_json(text: str | bytes, *, backend: str = "auto") -> Program:
        """Loads what `to_json` wrote. Any other text raises `jt.FormatError`, or is a sound program too."""
        name, parameters, traced, x64 = saving.from_json(text)
        return Program(name, parameters, traced, x64, require_backend(backend), has_checks(traced.program))

    def __str__(self) -> str:
        return str(self.jaxpr)

    def __repr__(self) -> str:
        return f"<jtile program {self.name}>"


def _as_operand(what: str, leaf: Any, wanted: Type) -> Any:
    require_argument(what, leaf)
    given = array_type(leaf)
    if given.shape != wanted.shape:
        raise ShapeError(
            f"{what} was traced with shape {wanted.shape}, but has {given.shape}; trace it again"
        )
    if given.dtype != wanted.dtype and not (
        given.weak and jnp.result_type(leaf, wanted.dtype) == wanted.dtype
    ):
        raise DTypeError(
            f"{what} was traced as {wanted.dtype}, but is {given.dtype}; cast it or trace it again"
        )
    if isinstance(leaf, int) and wanted.dtype.kind in "iu" and not fits(leaf, wanted.dtype):
        raise ArgumentError(f"{what} was traced as {wanted.dtype}, which cannot hold {leaf}")
    return jnp.asarray(leaf, wanted.dtype)
