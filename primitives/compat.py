"""Every private JAX import and every difference between JAX versions."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax._src import compilation_cache, config, xla_bridge
from jax._src.array import ArrayImpl
from jax._src.interpreters import partial_eval
from jax.extend import core

# Importing this adds a setting to the key of `jit`. Left to Pallas, it would make a kernel compile twice.
if jax.__version_info__ >= (0, 11):
    from jax.experimental.pallas import fuser  # noqa: F401

HAS_MOSAIC_GPU_KERNELS = jax.__version_info__ >= (0, 11, 2)
CONCRETE_ARRAY = ArrayImpl
_T = TypeVar("_T")


class cached_property(Generic[_T]):
    """As in Python 3.12. In 3.11 each one has a lock, and threads that compile at once deadlock on those."""

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> _T:
        if instance is None:
            return self  # type: ignore[return-value]
        return instance.__dict__.setdefault(self.compute.__name__, self.compute(instance))


def debug_info(name: str) -> Any:
    return core.DebugInfo("jtile", name, None, None)


@contextlib.contextmanager
def without_mesh() -> Iterator[None]:
    """Traces as on one device, even within `shard_map`, whose checks Pallas would otherwise have to serve."""
    with config._check_vma(False), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        yield


@contextlib.contextmanager
def staging() -> Iterator[None]:
    """For jtile's own traces, which must record every op and which keep their tracers for a while.

    Users' code still runs under `jax.ensure_compile_time_eval` and `jax.checking_leaks`.
    """
    with config.eager_constant_folding(False), config.check_tracer_leaks(False):
        yield


def make_jaxpr(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    with staging():
        return jax.make_jaxpr(function, **options)(*args)


def open_jaxpr(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A jaxpr and its constants. Before JAX 0.11 a closed jaxpr is a wrapper of its own."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def constants_as_inputs(closed: Any) -> tuple[Any, list[Any]]:
    """A jaxpr that takes the constants of `closed` as its first inputs, and those constants."""
    jaxpr, constants = open_jaxpr(closed)
    jaxpr = core.Jaxpr(
        [],
        [*jaxpr.constvars, *jaxpr.invars],
        jaxpr.outvars,
        jaxpr.eqns,
        jaxpr.effects,
        debug_info("function"),
    )
    return jaxpr, constants


def without_dead_code(jaxpr: Any) -> Any:
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def map_equations(value: Any, change: Callable[[core.JaxprEqn], core.JaxprEqn]) -> Any:
    """A jaxpr or a param, with `change` applied to each equation in it, at any depth."""
    if type(value) is tuple:
        return tuple(map_equations(item, change) for item in value)
    if isinstance(value, core.Jaxpr):
        params = ({name: map_equations(x, change) for name, x in eqn.params.items()} for eqn in value.eqns)
        return value.replace(eqns=[change(eqn.replace(params=new)) for eqn, new in zip(value.eqns, params)])
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=map_equations(value.jaxpr, change))
    return value


def persistent_cache() -> Any:
    """JAX's cache of compiled programs, with `get(key)` and `put(key, bytes)`; `None` if it is off."""
    if not (jax.config.jax_compilation_cache_dir and jax.config.jax_enable_compilation_cache):  # type: ignore[attr-defined]
        return None
    try:
        return compilation_cache._get_cache(xla_bridge.get_backend("cpu"))
    except (OSError, RuntimeError) as error:  # as JAX does, when the cache cannot be opened
        warnings.warn(f"JAX's persistent compilation cache cannot be used: {error}", stacklevel=2)
        return None


def constant_value(array: Any, depth: int = 16) -> np.ndarray | None:
    """The value of an array, even of one that `jit` has staged, if it follows from constants alone."""
    if not isinstance(array, jax.core.Tracer):
        return np.asarray(array)
    if not hasattr(array, "parent"):
        return None
    if (eqn := array.parent) is None:
        return (
            None if (value := array.get_const()) is None or value is array else constant_value(value, depth)
        )
    if not depth or eqn.effects or len(eqn.outvars) != 1:
        return None
    operands = [constant_value(tracer, depth - 1) for tracer in eqn.in_tracers]
    if any(operand is None for operand in operands):
        return None
    with jax.core.eval_context():
        result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return np.asarray(jax.tree.leaves(result)[0])


def called_jaxpr(eqn: core.JaxprEqn) -> Any:
    """The body of a call. Since JAX 0.12 functions such as `ldexp` are primitives that expand on demand."""
    if eqn.primitive.name == "call_hi_primitive":
        expand = functools.partial(eqn.primitive.to_lojax, **eqn.params)
        return make_jaxpr(expand, *(atom.aval for atom in eqn.invars))
    return eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]


def dot_operand(x: Any) -> Any:
    """On a CPU, JAX 0.10 cannot run some transposed bfloat16 dots into float32. Widening first is exact."""
    return x.astype("float32") if x.dtype == "bfloat16" and jax.__version_info__ < (0, 11) else x


def written_refs(eqn: core.JaxprEqn) -> list[core.Var]:
    """The refs among an equation's operands that it may change."""
    writes: list[Any] = [e for e in eqn.effects if type(e).__name__ in ("WriteEffect", "AccumEffect")]
    changed = {eqn.invars[e.input] if isinstance(e.input, int) else e.input for e in writes}
    return [atom for atom in eqn.invars if isinstance(atom, core.Var) and atom in changed]


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many constants and carries a `scan` has. JAX 0.12 describes its operands as a tree."""
    if "ft_in" in params:
        constants, carries, _ = params["ft_in"].unpack()
        return len(constants), len(carries)
    return params["num_consts"], params["num_carry"]


def read_only_ref(plgpu: Any) -> Any:
    """The type of a Ref that inline Mosaic GPU code only reads. JAX 0.11 does not tell those apart."""
    return plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


def store_shared(plgpu: Any, ref: Any, values: Any) -> None:
    """Fills a Ref in a GPU's shared memory, whatever conflicts between banks that takes."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, values, optimized=False)
    else:
        ref[...] = values
