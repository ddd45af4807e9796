"""`kernel`: a jtile function, made callable on JAX arrays."""

from __future__ import annotations

import functools
import inspect
import numbers
import re
import types
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jtile.arguments import Parameter, may_be_cut, require_argument
from jtile.call import Call
from jtile.lowering.backends import require_backend
from jtile.lowering.checker import raise_failed_check
from jtile.primitives.checks import checking, has_checks, is_checking
from jtile.primitives.compat import CONCRETE_ARRAY
from jtile.primitives.control.values import from_var, to_var
from jtile.primitives.errors import ArgumentError, DTypeError
from jtile.primitives.ir import Region, current_scope, is_tracing
from jtile.primitives.ops.packing import Packed, unpack
from jtile.primitives.ops.windows import read
from jtile.primitives.program import Traced, trace_program
from jtile.primitives.scalars.scalar import Scalar
from jtile.primitives.signatures import bind, naming_arguments
from jtile.primitives.tensor import Tensor, as_tensor
from jtile.program import Program
from jtile.reports.explanation import Explanation

_PLAIN_TYPES = frozenset({CONCRETE_ARRAY, int, float, bool})  # calls on these need no look at their leaves
CALLS_KERNELS = "calls kernels"  # in the memo of a program's outermost scope


class Kernel:
    """A jtile function. Calling it compiles it once for each set of array shapes, and runs it."""

    def __init__(
        self,
        fn: Callable[..., Any],
        backend: str,
        static_argnames: str | Iterable[str],
        donate_argnames: str | Iterable[str],
        check: bool,
        revise: Callable[[Region], Region] = lambda program: program,
    ) -> None:
        if not callable(fn):
            raise DTypeError(f"kernel takes a function, but got {fn!r}; options go by keyword")
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.backend, self.check = fn, require_backend(backend), bool(check)
        self._may_fail = self.check  # or some kernel that it calls is checked
        self.revise = revise  # how `jt.tune` adds its hints
        self.name: str = getattr(fn, "__name__", "kernel")
        self.signature = inspect.signature(fn)
        self.static_argnames = self._parameters("static_argnames", static_argnames)
        self.donate_argnames = self._parameters("donate_argnames", donate_argnames)

        def staged(*args: Any, **kwargs: Any) -> Any:
            return self._stage(*args, **kwargs)

        staged.__name__, staged.__signature__ = self.name, self.signature  # type: ignore[attr-defined]
        self._jitted = jax.jit(
            staged, static_argnames=self.static_argnames, donate_argnames=self.donate_argnames
        )
        # A derivative may still need an argument, so under JAX's transformations nothing is donated.
        self._borrowing = jax.jit(staged, static_argnames=self.static_argnames)

    def _stage(self, /, *args: Any, **kwargs: Any) -> Any:
        traced, arrays = self._trace(args, kwargs)
        check = self.check or has_checks(traced.program)
        self._may_fail |= check
        results = Call(traced.program, self.backend, self.name, check)(*arrays, *traced.captured)
        return jax.tree.unflatten(traced.results, results)

    def _parameters(self, option: str, names: str | Iterable[str]) -> tuple[str, ...]:
        names = (names,) if isinstance(names, str) else tuple(names)
        if unknown := [name for name in names if name not in self.signature.parameters]:
            raise ArgumentError(
                f"{option} names {unknown}, but the parameters of {self.name} are {self.signature}"
            )
        return names

    def with_options(self, **options: Any) -> Kernel:
        """The same function as a kernel with other options, such as `backend="xla"`."""
        names = ("backend", "static_argnames", "donate_argnames", "check", "revise")
        if unknown := options.keys() - names:
            raise ArgumentError(f"a kernel has no option {min(unknown)!r}; it has {', '.join(names[:-1])}")
        return Kernel(self.fn, **{name: options.get(name, getattr(self, name)) for name in names})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            current_scope().chain[0].memo[CALLS_KERNELS] = True
            return self._apply(*self._split(args, kwargs))
        try:
            is_plain = not kwargs and _PLAIN_TYPES.issuperset(map(type, args))
            leaves = () if is_plain else jax.tree.leaves((args, kwargs))
            if leaves and any(map(may_be_cut, leaves)):
                self._validate(args, kwargs)
            traced = self.donate_argnames and any(map(_is_tracer, leaves))
            results = (self._borrowing if traced else self._jitted)(*args, **kwargs)
            return jax.block_until_ready(results) if self._may_fail else results
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise_failed_check(error)
            self._validate(args, kwargs)
            raise

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As a method it takes `self`, which must be a pytree or static."""
        return self if instance is None else types.MethodType(self, instance)

    def trace(self, *args: Any, **kwargs: Any) -> Program:
        """The program for arguments like these, which may be `jax.ShapeDtypeStruct`s."""
        self._validate(args, kwargs)
        traced, _ = self._trace(args, kwargs)
        parameters = Parameter.of_call(self._split(args, kwargs)[0], self.static_argnames)
        check = self.check or has_checks(traced.program)
        return Program(self.name, parameters, traced, jax.config.jax_enable_x64, self.backend, check)

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """The compiler's plan for arguments like these: loops, paths, segments and kernels."""
        return self.trace(*args, **kwargs).explain()

    def __repr__(self) -> str:
        return f"<jtile kernel {self.name}>"

    def _split(self, args: tuple, kwargs: dict[str, Any]) -> tuple[inspect.BoundArguments, dict[str, Any]]:
        """The arguments as given, and those of them that are not static, in the signature's order."""
        bound = bind(self.name, self.signature, args, kwargs)
        return bound, {name: x for name, x in bound.arguments.items() if name not in self.static_argnames}

    def _apply(self, bound: inspect.BoundArguments, dynamic: dict[str, Any]) -> Any:
        for name, value in dynamic.items():
            bound.arguments[name] = jax.tree.map(_as_argument, value, is_leaf=lambda x: isinstance(x, Packed))
        with checking(self.check or is_checking()):
            return self.fn(*bound.args, **bound.kwargs)

    def _trace(self, args: tuple, kwargs: dict[str, Any]) -> tuple[Traced, list[Any]]:
        bound, dynamic = self._split(args, kwargs)
        leaves, tree = jax.tree.flatten_with_path(list(dynamic.values()))
        names = [
            list(dynamic)[path[0].idx] + re.sub(r"\W+", "_", jax.tree_util.keystr(path[1:]))
            for path, _ in leaves
        ]
        arrays = [leaf for _, leaf in leaves]

        def flat(*values: Any) -> Any:
            return self._apply(bound, dict(zip(dynamic, jax.tree.unflatten(tree, values))))

        traced = trace_program(flat, arrays, [name.rstrip("_") or name for name in names])
        return traced._replace(program=self.revise(traced.program)), arrays

    def _validate(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """Names the argument that JAX refused, if that is what went wrong."""
        bound, dynamic = self._split(args, kwargs)
        for name in self.static_argnames:
            try:
                hash(bound.arguments.get(name))
            except TypeError:
                raise DTypeError(f"the static argument {name!r} of {self.name} must be hashable") from None
        for name, value in dynamic.items():
            for leaf in jax.tree.leaves(value):
                require_argument(f"the argument {name!r} of {self.name}", leaf)


def _is_tracer(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _as_argument(leaf: Any) -> Tensor | Scalar:
    """A value as a kernel's function receives it."""
    if isinstance(leaf, Scalar):
        return leaf
    if isinstance(leaf, numbers.Integral) and not isinstance(leaf, bool):
        return from_var(to_var(leaf))
    tensor = unpack(leaf) if isinstance(leaf, Packed) else as_tensor(leaf)
    return read(tensor) if not tensor.shape and tensor.dtype.kind in "iu" else tensor


@naming_arguments
def kernel(
    fn: Callable[..., Any] | None = None,
    *,
    backend: str = "auto",
    static_argnames: str | Iterable[str] = (),
    donate_argnames: str | Iterable[str] = (),
    check: bool = False,
) -> Any:
    """Makes a kernel of a function written in jtile. It is also a decorator, with or without options."""

    def decorate(fn: Callable[..., Any]) -> Kernel:
        if isinstance(fn, Kernel):  # its function, keeping the arguments that must be static
            names = (static_argnames,) if isinstance(static_argnames, str) else static_argnames
            static = dict.fromkeys((*fn.static_argnames, *names))
            return Kernel(fn.fn, backend, static, donate_argnames, check, fn.revise)
        return Kernel(fn, backend, static_argnames, donate_argnames, check)

    return decorate if fn is None else decorate(fn)
