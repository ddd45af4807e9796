"""Builds a program from data, op by op. Every type, bound and box is inferred; none is believed."""

from __future__ import annotations

import contextlib
import functools
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jtile.primitives.control.cond import build_cond
from jtile.primitives.control.gradient import build_gradient
from jtile.primitives.control.loop import MAX_RANK, loop_body, loop_p
from jtile.primitives.control.while_loop import region_over, while_p
from jtile.primitives.errors import Error, FormatError, UnsupportedError
from jtile.primitives.hints import Hints, checked_hints, using_hints
from jtile.primitives.ir import OPS, Region, Var, current_scope, fresh_scalar, new_program
from jtile.primitives.ops.windows import fill
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Expr, Int
from jtile.primitives.scalars.scalar import narrowed
from jtile.primitives.storage import fields
from jtile.primitives.storage.fields import expect
from jtile.primitives.storage.functions import load_function
from jtile.primitives.storage.schema import GUARDED, param_readers
from jtile.primitives.tensor import Tensor
from jtile.primitives.types import ScalarType, TensorType

MAX_TERMS = 1000  # operands of an expression, and levels in it
_constant = fields.integer(-(2**1024), 2**1024)
_OPERATORS = ("add", "mul", "div", "mod", "min", "max", "ge", "eq", "select", "wrap", *al.BITWISE)
_MALFORMED = (Error, LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)


@contextlib.contextmanager
def reading(place: str) -> Iterator[None]:
    """Turns whatever bad data causes into a `FormatError` that names the innermost `place`."""
    try:
        yield
    except _MALFORMED as error:
        if isinstance(error, FormatError) and error.__cause__:
            raise
        message = error.args[0] if error.args else error
        why = f"{error} is missing" if isinstance(error, KeyError) else message
        raise FormatError(f"a program's JSON is invalid at {place}: {why}") from error


def load_program(data: dict[str, Any], inputs: Sequence[TensorType], scalar_names: Sequence[str]) -> Region:
    """The first inputs have `scalar_names`, and arrive as scalars if they are 0-d integers."""
    with reading("its functions"):
        reader = _Reader(fields.sequence(load_function)(data["functions"]))
    with new_program() as scope, reading("its body"):
        params = list(map(Var, inputs))
        for place, (name, type_) in enumerate(zip(scalar_names, inputs)):
            if not type_.shape and type_.dtype.kind in "iu":
                params[place] = Var(fresh_scalar(name, type_.dtype))
        results = [_filled(var) for var in reader.region(data["body"], *params)]
    return Region(params, results, scope.eqns)


def _filled(var: Var) -> Var:
    return var if isinstance(var.aval, ScalarType) else fill(Tensor(var)).ir


class _Reader:
    def __init__(self, functions: Sequence[Any]) -> None:
        self.known: ChainMap[int | str, Any] = (
            ChainMap()
        )  # in scope: variables by number, expressions by name
        self.count = 0
        number = fields.integer(0, len(functions) - 1)
        self.readers = param_readers(self.expression, lambda value: functions[number(value)])
        self.controls: dict[str, Callable[..., list[Var]]] = {
            "loop": self.loop,
            "while_loop": self.while_loop,
            "cond": self.cond,
            "gradient": self.gradient,
        }

    def region(self, data: Any, *params: Var) -> list[Var]:
        self.known = self.known.new_child()
        self.define(fields.record(data), params)
        fields.sequence(self.equation)(data["ops"])
        results = list(fields.sequence(self.variable)(data["results"]))
        self.known = self.known.parents
        return results

    def define(self, data: dict[str, Any], variables: Sequence[Var], usable_scalars: bool = False) -> None:
        numbers = fields.sequence(fields.size, [len(variables)])(data.get("defines", []))
        own = dict(zip(numbers, variables))
        for number, var in own.items():
            fields.shape(list(var.aval.shape))
            if usable_scalars or isinstance(
                var.aval, TensorType
            ):  # other scalars serve through their symbols
                self.known[number] = var
        for name, (number, place) in fields.record(data.get("binds", {})).items():
            value = own[number].aval.ints[fields.axis(place)]
            self.known[name] = al.settled(value) if isinstance(value, Expr) else value

    def variable(self, number: Any) -> Var:
        expect(type(number) is int and number in self.known, "a variable that is in scope", number)
        return self.known[number]

    def expression(self, value: Any) -> Int:
        if not isinstance(value, str):
            return _constant(value)
        expect(value in self.known, "a symbol or expression that is in scope", value)
        return self.known[value]

    def let(self, name: str, node: Any) -> None:
        operator = fields.one_of(*_OPERATORS)(node[0])
        value = al.SIMPLIFY[operator](*fields.sequence(self.expression, range(1, MAX_TERMS + 1))(node[1:]))
        terms, constant = al.linear(value)
        for factor in (constant, *terms.values()):
            _constant(factor)
        small = not isinstance(value, Expr) or max(len(value.args), value.order[0]) <= MAX_TERMS
        expect(small, f"an expression of at most {MAX_TERMS} terms and levels", name)
        self.known[name] = value

    def equation(self, data: Any) -> None:
        self.count += 1
        with reading(f"op {self.count}"):
            name = fields.one_of(*self.readers, *self.controls)(fields.record(data)["op"])
            for item in fields.record(data.get("let", {})).items():
                self.let(*item)
            operands = fields.sequence(self.variable)(data.get("operands", []))
            hints = dict(fields.record(data.get("hints", {})))
            with using_hints(
                Hints(fuse=fields.optional(fields.text)(hints.pop("fuse", None)), **checked_hints(**hints))
            ):
                emit = self.controls.get(name) or functools.partial(self.plain, name)
                results = emit(*operands, **fields.record(data.get("params", {})))
            self.define(data, results, usable_scalars=name == "scalar")

    def plain(self, name: str, /, *operands: Var, **params: Any) -> list[Var]:
        readers = self.readers[name]
        expect(params.keys() == readers.keys(), f"the params {list(readers)} of {name}", list(params))
        expect(
            all(isinstance(var.aval, TensorType) for var in operands),
            "tensors",
            [var.aval for var in operands],
        )
        emit = GUARDED.get(name, OPS[name].emit)
        return emit(*operands, **{key: read(params[key]) for key, read in readers.items()})

    def successors(self, data: Any, count: int) -> Callable[..., list[Var]]:
        """A body that ends in `count` carries. A result that may not cover its carry's box is filled."""

        def body(*params: Var) -> list[Var]:
            results, facts = self.region(data, *params), current_scope().facts
            expect(len(results) == count, f"{count} results", data["results"])
            return [
                result if all(map(facts.le, carry.aval.ints, result.aval.ints)) else _filled(result)
                for carry, result in zip(params[len(params) - count :], results)
            ]

        return body

    def loop(
        self, /, *init: Var, trips: Any, body: Any, variants: Any, parallel: Any, name: Any, **given: Any
    ) -> Any:
        expect(given.keys() == {"ranks", "variant_ranks"}, "no other params of a loop", list(given))
        read_ranks = fields.sequence(fields.integer(1, MAX_RANK))
        ranks, variant_ranks = read_ranks(given["ranks"]), read_ranks(given["variant_ranks"])
        expect(
            list(variant_ranks) == sorted(set(variant_ranks) - {1}), "ascending ranks above 1", variant_ranks
        )
        trips = narrowed(self.expression(trips))
        first, *others = (
            loop_body(trips, init, self.successors(data, len(init)), rank)
            for data, rank in zip([body, *variants], (1, *variant_ranks), strict=True)
        )
        # True is the user's assertion, as in `jt.loop`; the pass that analyses loops examines it anew.
        parallel = fields.optional(fields.flag)(parallel)
        return loop_p(
            *init,
            trips=trips,
            body=first,
            ranks=tuple(sorted({1, *ranks, *variant_ranks}, reverse=True)),
            variants=tuple(others),
            variant_ranks=variant_ranks,
            parallel=parallel,
            shared=(),
            reason="" if parallel is None else f"parallel={parallel}",
            name=fields.optional(fields.typed(str))(name),
        )

    def while_loop(self, /, *init: Var, test: Any, body: Any) -> list[Var]:
        trip = region_over(init, self.successors(body, len(init)))
        tested = region_over(init, functools.partial(self.region, test))
        types = [var.aval for var in tested.outvars]
        expect(len(types) == 1 and isinstance(types[0], ScalarType), "a test that gives a scalar", types)
        return while_p(*init, test=tested, body=trip)

    def cond(self, /, *, pred: Any, branches: Any) -> list[Var]:
        on_false, on_true = (functools.partial(self.region, branch) for branch in branches)
        return build_cond(narrowed(self.expression(pred)), on_true, on_false)

    def gradient(self, /, *operands: Var, count: Any, backward: Any, refusal: Any) -> list[Var]:
        count = fields.integer(1, len(operands))(count)
        error = None if refusal is None else UnsupportedError(fields.typed(str)(refusal))
        return build_gradient(
            operands[:count], operands[count:], functools.partial(self.region, backward), error
        )
