"""The simplifier, its bounds and the prover, against plain evaluation at every point of a small space."""

import os
import random

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import jtile as jt
from jtile.lowering.evaluate import Evaluator
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars import json_list
from jtile.primitives.scalars.expr import Expr, Symbol, bounds, fold
from jtile.primitives.scalars.facts import NOTHING
from jtile.primitives.signs.verify import never_negative

EFFORT = int(os.environ.get("JTILE_TEST_EFFORT", "1"))


def examples(count):
    quiet = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    return settings(max_examples=count * EFFORT, derandomize=True, **quiet)


FREE, N = Symbol("free"), Symbol("n", -5, 9, "value")
COUNTER = Symbol("i", 0, 8, "counter", N)
SYMBOLS = [FREE, N, COUNTER, Symbol("bit", 0, 1, "value"), Symbol("neg", -3, -1, "value")]
_grid = np.meshgrid([-33, -8, -1, 0, 1, 4, 7, 64], *(range(s.lo, s.hi + 1) for s in SYMBOLS[1:]))
POINTS = {symbol: axis[_grid[2] < _grid[1]].astype(object) for symbol, axis in zip(SYMBOLS, _grid)}
# Python's own integers, so that nothing wraps.
SAMPLE = np.random.default_rng(0).permutation(len(POINTS[N]))[:400]
POINTS = {symbol: values[SAMPLE] for symbol, values in POINTS.items()}


def unless_zero(divide):
    return lambda a, b: np.where(b == 0, 0, divide(a, np.where(b == 0, 1, b)))


def truncated(a, b):
    return np.sign(a * b) * (abs(a) // abs(b))


UNARY = {"pos": np.positive, "neg": np.negative, "not": lambda a: a == 0}
BINARY = {
    **{"add": lambda *xs: sum(xs), "sub": np.subtract, "mul": np.multiply},
    **{"div": unless_zero(np.floor_divide), "mod": unless_zero(np.mod), "tdiv": unless_zero(truncated)},
    "tmod": unless_zero(lambda a, b: a - b * truncated(a, b)),
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
    **{"min": lambda *xs: np.min(xs, 0), "max": lambda *xs: np.max(xs, 0)},
    **{"and": lambda a, b: (a != 0) & (b != 0), "or": lambda a, b: (a != 0) | (b != 0)},
}
MEANINGS = {**UNARY, **BINARY, "select": lambda pred, a, b: np.where(pred != 0, a, b)}


def values(x, known=None):
    """`x` at every point."""
    known = dict(POINTS) if known is None else known
    if not isinstance(x, Expr):
        return np.full(len(SAMPLE), x, object)
    if x not in known:
        result = MEANINGS[x.op](*(values(arg, known) for arg in x.args))
        known[x] = (result * 1).astype(object)
    return known[x]


def simplified(x):
    return fold(x, al.SIMPLIFY, {})


def random_expression(rng, depth=3):
    """Parts recur, and divisors are mostly constants, since that is what the rewrites look for."""
    parts = []

    def constant():
        return rng.choice([-4, -3, -2, -1, 0, 1, 2, 2, 3, 4, 4, 6, 8])

    def node(depth):
        if depth == 0 or rng.random() < 0.15:
            return rng.choice([constant(), *SYMBOLS, N, COUNTER, *parts])
        op = rng.choice([*MEANINGS, *["add", "sub", "mul", "div", "mod", "min", "max"] * 4])
        args = [node(depth - 1) for _ in range(1 if op in UNARY else 2 if op in BINARY else 3)]
        if op in ("mul", "div", "mod") and rng.random() < 0.75:
            args[1] = constant()
        parts.append(Expr(op, *args))
        return parts[-1]

    return node(depth), node(depth - 1), node(depth - 1), node(depth - 1)


EXPRESSIONS = st.randoms(use_true_random=True).map(random_expression)


@examples(300)
@given(EXPRESSIONS)
def test_rewrites_bounds_and_divisors_are_sound(expressions):
    for written in expressions:
        x, expected = simplified(written), values(written)
        assert (values(x) == expected).all(), x
        assert bounds(x)[0] <= expected.min() and expected.max() <= bounds(x)[1], x
        assert not (expected % divisor if (divisor := al.divisor(x)) else expected).any(), x


@examples(100)
@given(EXPRESSIONS, st.integers(-6, 6), st.integers(-3, 3))
def test_quotient_and_remainder_recombine(expressions, size, factor):
    x, other = expressions[1:3]
    written = Expr("add", Expr("mul", Expr("div", x, size), size * factor), other)
    written = Expr("add", written, Expr("mul", Expr("mod", x, size), factor))
    assert (values(simplified(written)) == values(written)).all()
    if size:
        assert (values(al.cdiv(simplified(x), size)) == -(-values(x) // size)).all()


@examples(300)
@given(EXPRESSIONS, st.booleans(), st.booleans())
def test_the_prover_proves_only_what_is_true(expressions, first_holds, second_holds):
    x, y, first, second = map(simplified, expressions)
    second = al.ge(second, y)
    facts = NOTHING.assuming(first, first_holds).assuming(second, second_holds)
    where = ((values(first) != 0) == first_holds) & ((values(second) != 0) == second_holds)
    if not where.any():
        return
    assert all((values(fact)[where] >= 0).all() for fact in facts.known)
    for goal in x, al.minimum(x, y), al.select(al.eq(x, y), first, second):
        assert (values(facts.reduce(goal)) == values(goal))[where].all(), goal
    # The claims that are only just false are those that an unsound step would let through.
    for a, b in (x, y), (y, x), (0, x), (x, 0), (y, 0), (COUNTER, x), (x, N):
        assert not facts.le(al.add(a, (values(b) - values(a))[where].min() + 1), b), (a, b)


@examples(100)
@given(EXPRESSIONS)
def test_an_index_said_to_be_harmless_is(expressions):
    facts = NOTHING.assuming(al.ge(N, 0)).assuming(al.ge(FREE, 0))
    for index in map(simplified, expressions):
        if never_negative(index, facts):
            at = values(index)[(POINTS[FREE] >= 0) & (POINTS[N] >= 0)]
            assert (at >= -1).all(), index  # -1 may be chosen as a marker


@examples(100)
@given(EXPRESSIONS)
def test_json_keeps_a_list_and_its_value(expressions):
    point = {symbol.name: POINTS[symbol][0] for symbol in SYMBOLS}
    for x in expressions[0], simplified(expressions[0]):
        loaded = jt.Scalar.from_json(items := json_list.dump(x))
        assert loaded.to_json() == items
        assert loaded.evaluate(point) == loaded.simplify().evaluate(point) == values(x)[0]


@examples(200)
@given(st.lists(st.one_of(st.integers(-1, 24), st.sampled_from(["a", None, 1.0, True, []])), max_size=12))
def test_any_list_loads_or_is_refused(items):
    try:
        assert jt.Scalar.from_json(items).to_json() == items
    except jt.FormatError as error:
        assert "JSON" in str(error)


@pytest.mark.parametrize("seed", range(EFFORT))
def test_lax_evaluation_agrees(seed):
    rng = random.Random(seed)
    written = [x for _ in range(15) for x in random_expression(rng)]
    written += [Expr(op, a, b) for op in ("div", "mod") for a in SYMBOLS[:3] for b in (*SYMBOLS, 3, -3)]

    def run(*arguments):
        evaluator = Evaluator()
        evaluator.known.update(zip(SYMBOLS, arguments))
        return [evaluator.integer(simplified(x)) + 0 * arguments[0] for x in written]

    with jax.enable_x64(True):
        results = jax.jit(jax.vmap(run))(*(POINTS[symbol].astype(np.int64) for symbol in SYMBOLS))
    for x, result in zip(written, results):
        assert result.tolist() == values(x).tolist(), x
