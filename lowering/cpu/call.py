"""Pallas kernels as native CPU code."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jtile.lowering.cpu import independence
from jtile.lowering.cpu.codegen.kernel import Kernel, emit_kernel
from jtile.lowering.cpu.codegen.program import read_program
from jtile.lowering.cpu.machine.target import get_target
from jtile.lowering.cpu.runtime.custom_call import native_call
from jtile.primitives import compat
from jtile.primitives.errors import UnsupportedError
from jtile.primitives.signatures import bind

MIN_PARALLEL_ELEMENTS = 1 << 16  # below this, waking another thread costs more than it saves


@functools.wraps(pl.pallas_call, assigned=(), updated=())  # for its signature
def pallas_call(kernel: Callable[..., None], out_shape: Any, **options: Any) -> Callable[..., Any]:
    """`pl.pallas_call`, with the same options, compiled to vector code for the CPU.

    Axes of the grid run in parallel where the index maps prove that their steps are independent.
    """
    bind("pallas_call", inspect.signature(pl.pallas_call), (kernel, out_shape), options)
    traced = pl.pallas_call(kernel, out_shape, **options)
    return traced if options.get("interpret") else jax.jit(_native(traced))


def _native(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with its Pallas calls compiled. Its `jvp` is that which Pallas derives, compiled too."""
    run = jax.custom_jvp(
        jax.custom_batching.sequential_vmap(functools.partial(_compiled, function, _call_blocked))
    )

    def push(primals: Any, tangents: Any) -> Any:
        try:
            return jax.jvp(function, primals, tangents)[1]
        except (NotImplementedError, AssertionError) as error:
            raise UnsupportedError(
                f"Pallas cannot differentiate this call ({error!r}); give it a `jax.custom_jvp`"
            ) from error

    @run.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        return run(*primals), jax.tree.map(_forward_only, _native(push)(primals, tangents))

    return run


def _forward_only(tangent: Any) -> Any:
    return tangent if tangent.dtype == jax.dtypes.float0 else _forward_only_p.bind(tangent)


def _refuse_transpose(*_: Any) -> None:
    raise UnsupportedError("a Pallas call has no reverse derivative; wrap it in `jax.custom_vjp`")


# The identity, which names the cause when JAX tries to transpose a Pallas call.
_forward_only_p = core.Primitive("jtile_forward_only")
_forward_only_p.def_impl(lambda x: x)
_forward_only_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_forward_only_p, lambda _, x: [x])
batching.defvectorized(_forward_only_p)
ad.deflinear2(_forward_only_p, _refuse_transpose)


def native_kernel(
    kernel_fn: Callable[..., None],
    *,
    out_shape: Any,
    grid: Sequence[Any] = (),
    scratch_shapes: Sequence[Any] = (),
    input_output_aliases: Mapping[int, int] | None = None,
    name: str = "kernel",
    workers: int | None = None,
    execute: Callable[..., list[Any]] = native_call,
) -> Callable[..., Any]:
    """A kernel on whole arrays whose grid steps are independent. Up to `workers` threads run them."""
    traced = pl.pallas_call(
        kernel_fn,
        out_shape,
        grid=tuple(grid),
        scratch_shapes=tuple(scratch_shapes),
        input_output_aliases=dict(input_output_aliases or {}),
        name=name,
    )

    def call(eqn: core.JaxprEqn, operands: Sequence[Any]) -> list[Any]:
        axes = range(len(grid)) if workers != 1 else ()
        return _call(eqn, operands, dict(eqn.params["input_output_aliases"]), axes, execute, workers)

    return functools.partial(_compiled, traced, call)


def _compiled(function: Callable[..., Any], call: Callable[..., Sequence[Any]], *args: Any) -> Any:
    """Runs `function`, with `call(eqn, operands)` in place of Pallas's primitive."""
    closed, shapes = compat.make_jaxpr(lambda *args: function(*args), *args, return_shape=True)
    jaxpr = closed.jaxpr
    values = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *jax.tree.leaves(args)], strict=True)
    )

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        operands, primitive = list(map(read, eqn.invars)), eqn.primitive
        if primitive.name == "pallas_call":
            results = call(eqn, operands)
        else:
            results = jax.tree.leaves(primitive.bind(*operands, **primitive.get_bind_params(eqn.params)))
        values.update(zip(eqn.outvars, results))
    return jax.tree.unflatten(jax.tree.structure(shapes), map(read, jaxpr.outvars))


def _call_blocked(eqn: core.JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Works out from the kernel itself what `native_kernel` takes on trust."""
    jaxpr, mapping = eqn.params["jaxpr"], eqn.params["grid_mapping"]
    program, aliases = read_program(jaxpr), dict(eqn.params["input_output_aliases"])
    inputs = len(operands) - mapping.num_dynamic_grid_bounds
    if len(mapping.block_mappings) != inputs + len(eqn.outvars) - mapping.num_index_operands:
        raise UnsupportedError(f"Pallas {jax.__version__} cannot differentiate a call that takes integers")
    refs = program.inputs[: inputs + len(eqn.outvars)]
    first_write = {ref: i for i, step in reversed(list(enumerate(program.steps))) for ref in step.written}
    written = [position for position, ref in enumerate(refs) if ref in first_write]
    snapshots = []
    for source, result in aliases.items():
        reader, writer = refs[source], refs[inputs + result]
        if reader in first_write and writer.users:
            raise UnsupportedError(
                f"the kernel writes to input {source} and uses its alias; use the output only"
            )
        if any(
            reader in step.inputs for step in program.steps[first_write.get(writer, len(program.steps)) :]
        ):
            snapshots.append(source)
    # An input that the kernel writes to gets a result of its own, so XLA keeps the caller's array intact.
    spare = [position for position in written if position < inputs and position not in aliases]
    axes = independence.parallel_axes(jaxpr, mapping, written, {a: inputs + b for a, b in aliases.items()})
    aliases.update((position, len(eqn.outvars) + i) for i, position in enumerate(spare))
    elements = sum(math.prod(np.shape(x)) for x in (*operands, *eqn.params["out_avals"]))
    axes = axes if elements >= MIN_PARALLEL_ELEMENTS else []
    return _call(eqn, operands, aliases, axes, written=written, snapshots=snapshots)


def _call(
    eqn: core.JaxprEqn,
    operands: Sequence[Any],
    aliases: Mapping[int, int],
    axes: Sequence[int],
    execute: Callable[..., list[Any]] = native_call,
    workers: int | None = None,
    **blocks: Any,
) -> list[Any]:
    """`aliases` maps inputs to results, and may name results beyond the kernel's own."""
    target, mapping = get_target(), eqn.params["grid_mapping"]
    aliases = {source + mapping.num_dynamic_grid_bounds: result for source, result in aliases.items()}
    inputs, outputs = ([var.aval for var in variables] for variables in (eqn.invars, eqn.outvars))
    spare = [inputs[source] for source, result in aliases.items() if result >= len(outputs)]
    same = {source: len(inputs) + result for source, result in aliases.items()}
    kernel = Kernel(eqn.params["jaxpr"], mapping, [*inputs, *outputs, *spare], same, axes, **blocks)
    tasks = math.prod(
        size if isinstance(size := mapping.grid[axis], int) else target.workers for axis in axes
    )
    text, scratch_bytes = emit_kernel(kernel, target)
    return execute(
        text,
        operands,
        [*outputs, *spare],
        target=target,
        aliases=aliases,
        scratch_bytes=scratch_bytes,
        workers=min(workers or target.workers, max(tasks, 1)),
        name=eqn.params["name"] or "kernel",
    )[: len(outputs)]
