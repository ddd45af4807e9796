"""The kernels of a lowered program, and the code of each."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jtile.lowering.cpu.call import native_kernel
from jtile.lowering.cpu.runtime import machine_code
from jtile.lowering.grid import grid_axes
from jtile.lowering.pallas.launches import Launcher
from jtile.primitives.control.call import call_p
from jtile.primitives.control.launch import launch_p
from jtile.primitives.errors import Line
from jtile.primitives.ir import Eqn, Region, Var


@dataclasses.dataclass(frozen=True)
class KernelReport:
    name: str
    unit: str  # "cube", "vector" or "mixed"
    backend: str
    grid: tuple[int | str, ...]  # text where a size is known only at run time
    tiles: tuple[int, ...]
    threads: int  # the most workers that share its grid
    groups: tuple[tuple[str, ...], ...]  # its ops, by the group that they came from
    lines: tuple[Line, ...]
    after: tuple[str, ...]  # the kernels whose results it needs
    notes: tuple[str, ...]

    @property
    def threaded(self) -> bool:
        return self.threads > 1

    @property
    def summary(self) -> str:
        grid = f"grid ({', '.join(map(str, self.grid))})" if self.grid else "no grid"
        return f"{self.unit}, {self.backend}, {grid}" + (f", tiles {self.tiles}" if self.tiles else "")


def launches(program: Region) -> list[Eqn]:
    """Each kernel once, those of the stretches that repeat too."""
    found: list[Eqn] = []
    for eqn in program.walk():
        if eqn.primitive is call_p:
            found += launches(eqn.params["callee"].program)
        elif eqn.primitive is launch_p:
            found.append(eqn)
    return list(dict.fromkeys(found))


def kernel_reports(program: Region, backend: str) -> Iterator[KernelReport]:
    needs = _dependences(program, {})
    for eqn in launches(program):
        plan = eqn.params["plan"]
        yield KernelReport(
            name=eqn.params["name"],
            unit=plan.unit,
            backend="xla" if plan.left_to_xla else backend,
            grid=tuple(size if isinstance(size, int) else str(size) for _, size in grid_axes(eqn)),
            tiles=plan.tiles,
            threads=plan.threads,
            groups=plan.groups,
            lines=tuple(sorted({inner.line for inner in eqn.params["body"].walk() if inner.line})),
            after=tuple(needs[eqn]),
            notes=(plan.left_to_xla,) if plan.left_to_xla else plan.notes,
        )


def _dependences(region: Region, made_by: dict[Any, dict[str, None]]) -> dict[Eqn, dict[str, None]]:
    """The names of the launches that each one reads from; `made_by` has them for variables and symbols."""
    needs: dict[Eqn, dict[str, None]] = {}

    def sources(items: Sequence[Any]) -> dict[str, None]:
        return {name: None for item in items for name in made_by.get(item, ())}

    for eqn in region.eqns:
        before = sources([*eqn.uses.vars, *sorted(eqn.uses.symbols, key=lambda symbol: symbol.order)])
        if eqn.primitive is launch_p:
            needs[eqn], before = before, {eqn.params["name"]: None}
        elif eqn.primitive is call_p:
            callee = eqn.params["callee"].program
            made_by.update({param: sources([var]) for param, var in zip(callee.invars, eqn.invars)})
            needs = _dependences(callee, made_by) | needs
            before = sources(callee.outvars)
        elif eqn.regions:
            for inner in eqn.regions:
                made_by.update(dict.fromkeys(inner.invars, sources(eqn.invars)))
                needs |= _dependences(inner, made_by)
            before = sources([var for inner in eqn.regions for var in inner.outvars])
        made_by.update(dict.fromkeys((*eqn.outvars, *eqn.binds), before))
    return needs


def glue(region: Region) -> Iterator[str]:
    """The ops that XLA runs between the kernels."""
    for eqn in region.eqns:
        if eqn.primitive is not launch_p and eqn.primitive.name not in ("scalar", "empty"):
            yield eqn.label
            for inner in eqn.regions:
                yield from glue(inner)


class Listing(NamedTuple):
    pallas: str
    assembly: str


def abstract_arguments(params: Sequence[Var]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in params]


def cpu_listings(program: Region) -> dict[str, Listing]:
    """Each kernel as Pallas traces it, and as the native back end compiles it."""
    assembly: dict[str, str] = {}
    listings: dict[str, Listing] = {}

    def disassemble(
        text: str, _: Any, types: Sequence[Any], *, target: Any, name: str, **__: Any
    ) -> list[Any]:
        assembly[name] = machine_code.assembly(text, target)
        return [jnp.zeros(type_.shape, type_.dtype) for type_ in types]

    def runner(kernel: Any, *, name: str, workers: int, **options: Any) -> Any:
        def call(*operands: Any) -> Any:
            results = native_kernel(kernel, name=name, workers=workers, execute=disassemble, **options)(
                *operands
            )
            traced = jax.make_jaxpr(lambda *xs: pl.pallas_call(kernel, **options)(*xs))(*operands)
            [eqn] = (eqn for eqn in traced.eqns if "grid_mapping" in eqn.params)
            listings[name] = Listing(str(eqn.params["jaxpr"]), assembly[name])
            return results

        return call

    with jax.enable_x64(True):
        jax.eval_shape(functools.partial(Launcher(runner).run, program), *abstract_arguments(program.invars))
    return listings
