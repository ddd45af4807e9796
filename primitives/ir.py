"""The IR: a jaxpr of jtile primitives, and the scopes in which one is built.

Two things differ from a plain jaxpr. A region (a loop's body, a branch) may use the variables around
it without listing them. And integer expressions stand in params and types, where they name symbols;
a symbol is bound by the region parameter or equation result in whose type it first appears.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from jax.extend import core, source_info_util

from jtile.primitives import compat
from jtile.primitives.compat import cached_property
from jtile.primitives.errors import Line, TraceError, UnsupportedError, user_line
from jtile.primitives.hints import Hints, current_hints, using_hints
from jtile.primitives.printing import region_text
from jtile.primitives.scalars.expr import Int, Role, Symbol, symbols_of
from jtile.primitives.scalars.facts import NOTHING, Facts
from jtile.primitives.signatures import naming_arguments
from jtile.primitives.types import ScalarType, Type, integer_range

MAX_NESTING = 48


class Var(core.Var):
    aval: Any  # a `Type`


class Boxed(NamedTuple):
    """An array and the extents of its valid box, as Python ints or traced scalars."""

    data: Any
    box: tuple[Any, ...]


OPS: dict[str, Op] = {}


class Op(core.Primitive):
    """A primitive with its rules. Calling it adds an equation to the current scope.

    - `infer(*types, **params)` is the abstract-eval rule: it checks the operands and gives the result types.
    - `compute(*boxed, **params)` is the arithmetic, in `lax` ops. Expressions in params arrive evaluated.
      Data outside an operand's box is garbage, and so may the result's be.
    - `follows(*types, **params)` says how to tile: for each axis of each operand, the result axis
      that it moves along with, or `None` if it is needed whole. A result axis that nothing follows
      cannot be tiled.
    """

    def __init__(
        self,
        name: str,
        infer: Callable[..., Any],
        compute: Callable[..., Any] | None = None,
        follows: Callable[..., Sequence[Sequence[int | None]]] | None = None,
        *,
        multiple_results: bool = False,
        unit: str = "vector",
    ) -> None:
        super().__init__(name)
        self.infer, self.compute, self.follows = infer, compute, follows
        self.multiple_results, self.unit = multiple_results, unit
        self.def_abstract_eval(infer)
        OPS[name] = self

    def emit(self, *operands: Var, **params: Any) -> list[Var]:
        types = self.infer(*(operand.aval for operand in operands), **params)
        results = [Var(type_) for type_ in (types if self.multiple_results else [types])]
        current_scope().eqns.append(Eqn(self, operands, results, params))
        return results

    def __call__(self, *operands: Var, **params: Any) -> Any:
        results = self.emit(*operands, **params)
        return results if self.multiple_results else results[0]


class Uses(NamedTuple):
    """What a piece of a program needs from around it, in order of first use."""

    vars: tuple[Var, ...]
    symbols: frozenset[Symbol]


class Eqn(core.JaxprEqn):
    """An equation that remembers the user's line and hints."""

    primitive: Op
    invars: list[Var]  # type: ignore[assignment]
    outvars: list[Var]  # type: ignore[assignment]

    def __init__(self, op: Op, invars: Sequence[Var], outvars: Sequence[Var], params: dict[str, Any]) -> None:
        source = source_info_util.new_source_info()
        super().__init__(list(invars), list(outvars), op, params, core.no_effects, source, None)
        self.line: Line | None = user_line()
        self.hints: Hints = current_hints()

    @property
    def label(self) -> str:
        """The op as a user would call it."""
        return str(self.params.get("fn") or self.params.get("kind") or self.params.get("op", self.primitive))

    def replaced(self, invars: Sequence[Var], outvars: Sequence[Var], **params: Any) -> Eqn:
        """This equation with other parts, taken as they are: nothing is inferred or emitted."""
        eqn = Eqn(self.primitive, invars, outvars, {**self.params, **params})
        eqn.line, eqn.hints = self.line, self.hints
        return eqn

    def with_regions(self, change: Callable[[Region], Region]) -> Eqn:
        """This equation with `change`, which must keep a region's types, applied to each region."""

        def changed(value: Any) -> Any:
            if isinstance(value, Region):
                return change(value)
            return tuple(map(changed, value)) if type(value) is tuple else value

        if not self.regions:
            return self
        return self.replaced(
            self.invars, self.outvars, **{name: changed(x) for name, x in self.params.items()}
        )

    @cached_property
    def regions(self) -> list[Region]:
        nested = (value if isinstance(value, tuple) else (value,) for value in self.params.values())
        return [item for items in nested for item in items if isinstance(item, Region)]

    @cached_property
    def uses(self) -> Uses:
        regions = self.regions
        variables = dict.fromkeys([*self.invars, *(var for region in regions for var in region.uses.vars)])
        own = symbols_of((*self.params.values(), *(var.aval.ints for var in self.invars)))
        return Uses(tuple(variables), own.union(*(region.uses.symbols for region in regions)))

    @cached_property
    def binds(self) -> frozenset[Symbol]:
        return type_symbols(self.outvars) - self.uses.symbols


class Region(core.Jaxpr):
    """A program, or the body of a loop, branch or kernel."""

    invars: list[Var]  # type: ignore[assignment]
    outvars: list[Var]  # type: ignore[assignment]
    eqns: list[Eqn]  # type: ignore[assignment]

    def __init__(self, invars: Sequence[Var], outvars: Sequence[Var], eqns: Sequence[Eqn]) -> None:
        super().__init__([], list(invars), list(outvars), list(eqns), debug_info=compat.debug_info("region"))

    @cached_property
    def uses(self) -> Uses:
        inner = {*self.invars, *(var for eqn in self.eqns for var in eqn.outvars)}
        used = dict.fromkeys([*(var for eqn in self.eqns for var in eqn.uses.vars), *self.outvars])
        tensors = [var for var in (*self.invars, *self.outvars) if var not in self.scalar_params]
        symbols = type_symbols(tensors).union(*(eqn.uses.symbols for eqn in self.eqns))
        return Uses(tuple(var for var in used if var not in inner), symbols - self.binds)

    @cached_property
    def scalar_params(self) -> list[Var]:
        return [var for var in self.invars if isinstance(var.aval, ScalarType)]

    @cached_property
    def binds(self) -> frozenset[Symbol]:
        return type_symbols(self.scalar_params).union(*(eqn.binds for eqn in self.eqns))

    def __str__(self) -> str:
        return region_text(self)

    __repr__ = __str__

    def walk(self) -> Iterator[Eqn]:
        """Every equation, those of nested regions too."""
        for eqn in self.eqns:
            yield eqn
            for region in eqn.regions:
                yield from region.walk()

    def all_regions(self) -> list[Region]:
        """This region and those nested in it, at any depth."""
        return [self, *(region for eqn in self.walk() for region in eqn.regions)]


def type_symbols(variables: Iterable[Var]) -> frozenset[Symbol]:
    return symbols_of(tuple(var.aval.ints for var in variables))


@dataclasses.dataclass(eq=False)
class Scope:
    """A region being built."""

    parent: Scope | None = None
    facts: Facts = NOTHING
    eqns: list[Eqn] = dataclasses.field(default_factory=list)
    memo: dict[Any, Any] = dataclasses.field(default_factory=dict)  # values that inner scopes may reuse
    results: Sequence[Var] = ()  # once it is built

    def __post_init__(self) -> None:
        self.chain: tuple[Scope, ...] = (*(self.parent.chain if self.parent else ()), self)
        self.names: dict[str, int] = self.parent.names if self.parent else {}
        self.captured: dict[int, tuple[Any, Var]] = self.parent.captured if self.parent else {}
        if len(self.chain) > MAX_NESTING:
            raise UnsupportedError(f"loops and conditions nest more than {MAX_NESTING} deep; flatten some")

    def recall(self, key: Any) -> Any:
        return next((scope.memo[key] for scope in reversed(self.chain) if key in scope.memo), None)


_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)


def is_tracing() -> bool:
    return _scope.get() is not None


def current_scope() -> Scope:
    if (scope := _scope.get()) is None:
        raise TraceError("this works only inside a kernel; decorate the function with `jt.kernel`")
    return scope


def require_visible(scope: Scope | None, what: str) -> None:
    active = _scope.get()
    if scope is not None and (active is None or scope not in active.chain):
        raise TraceError(
            f"{what} escaped from the loop body, branch or kernel that made it, through a Python variable; "
            "return it as a carry or a result instead"
        )


@contextlib.contextmanager
def entered(scope: Scope | None) -> Iterator[Any]:
    token = _scope.set(scope)
    try:
        yield scope
    finally:
        _scope.reset(token)


@contextlib.contextmanager
def new_program() -> Iterator[Scope]:
    with entered(Scope()) as scope, using_hints(Hints()):
        yield scope


def build_region(
    types: Sequence[Type], body: Callable[..., Sequence[Var]], facts: Facts | None = None
) -> Region:
    """Traces `body`, a function of variables with `types`, in a scope nested in the current one."""
    parent = current_scope()
    params = [Var(type_) for type_ in types]
    with entered(Scope(parent, facts or parent.facts)) as scope:
        scope.results = body(*params)
    return Region(params, scope.results, scope.eqns)


def fresh_name(stem: str) -> str:
    """`stem`, numbered if the program already uses it."""
    names = current_scope().names
    name, stem = stem, stem.rstrip("0123456789") or "_"
    while name in names:
        names[stem] = names.get(stem, 0) + 1
        name = f"{stem}{names[stem]}"
    names[name] = 0
    return name


def fresh_symbol(stem: str, lo: int, hi: int, role: Role = "value", limit: Int | None = None) -> Symbol:
    return Symbol(fresh_name(stem), lo, hi, role, limit)


def fresh_scalar(stem: str, dtype: Any, weak: bool = False) -> ScalarType:
    """The type of a new scalar about which only its `dtype` is known."""
    return ScalarType(fresh_symbol(stem, *integer_range(dtype)), dtype, weak)


@naming_arguments
def fuse() -> contextlib.AbstractContextManager[None]:
    """Asks for the ops inside to run as one kernel."""
    hints = current_hints()
    name = hints.fuse or (fresh_name("fuse") if is_tracing() else None)
    return using_hints(dataclasses.replace(hints, fuse=name))
