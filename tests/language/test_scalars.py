"""Scalars: their values, their JSON lists, and the boxes and trip counts made of them."""

import operator

import numpy as np
import pytest
from support import assert_close, uniform

import jtile as jt

BINARY = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
BINARY += [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def every_operator(a, b):
    named = [jt.minimum(a, b), jt.maximum(a, b), jt.cdiv(a, b), jt.where(a > b, a, b)]
    return [+a, -a, ~a, a & b, a | b, *(op(a, b) for op in BINARY), *named]


def in_python(a, b):
    named = [min(a, b), max(a, b), -(-a // b), a if a > b else b]
    return [+a, -a, ~a, a & b, a | b, *(op(a, b) for op in BINARY), *named]


def test_symbols_with_values():
    results = every_operator(jt.symbol("a", 100), jt.symbol("b", 50))
    assert [x.value for x in results] == in_python(100, 50)


def test_free_symbols_have_no_value_until_evaluated():
    results = every_operator(a := jt.symbol("a"), b := jt.symbol("b"))
    assert (a + b).value is None and (a + b).evaluate({"a": 100, "b": 50}) == 150
    assert [x.evaluate({"a": -7, "b": 2}) for x in results] == in_python(-7, 2)
    with pytest.raises(jt.ArgumentError, match="'b'"):
        (a + b).evaluate({"a": 1})


def test_operators_at_run_time(kernel):
    run = kernel(every_operator)
    for a, b in (100, 50), (-7, 2), (7, -2), (0, -3):
        assert run(a, b) == in_python(a, b)
    assert kernel(lambda a, b: (a // b, a % b, jt.cdiv(a, b)))(5, 0) == (-2, 0, -2)  # as in JAX


def test_a_list_from_another_framework_round_trips():
    items = [2, 6, 2, 16, 3, 1, "RUNTIME_GetInputDataInt32Dim1", 1, "INPUT_actSeqs", 1, "bIdx", 0, 256]
    scalar = jt.Scalar.from_json(items)
    assert scalar.to_json() == items
    values = {"RUNTIME_GetInputDataInt32Dim1": operator.getitem, "INPUT_actSeqs": [100, 1000, -300]}
    assert [scalar.evaluate({**values, "bIdx": index}) for index in range(3)] == [0, 3, -1]


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ("[0, 1]", "is a list"),
        ([2, 3, 0, 1], "ends after 4 items"),
        ([0, 1, 0], "goes on after its end"),
        ([2, 99, 0, 1], "an opcode"),
        ([0, 1.5], "a 64-bit integer"),
        ([2, 1] * 300 + [0, 1], "deeper than the limit"),
        ([0] * 200_000, "the limit is 100000"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_lists(items, message):
    with pytest.raises(jt.FormatError, match=message):
        jt.Scalar.from_json(items)


@pytest.mark.parametrize(("shape", "tile", "axis"), [((16, 64), (16, 16), 1), ((4, 64), (1, 64), 0)])
def test_the_extent_of_a_view(kernel, shape, tile, axis):
    def window(x, k):
        return jt.view(x, tile, (0, 16 * k) if axis else (k, 0))

    extent = kernel(lambda x, k: window(x, k).valid_shape[axis])
    for k in (*range(7), 10**6):
        assert extent(uniform(shape), k) == np.clip(shape[axis] - tile[axis] * k, 0, tile[axis])

    seen = []

    def body(k, out):
        seen.append([extent.value for extent in window(out, k).valid_shape])
        return jt.assemble(out, window(out, k) * 2, (0, 16 * k) if axis else (k, 0))

    result = kernel(lambda x: jt.loop(0, 4, body, jt.loop(0, 4, body, jt.loop(0, 4, body, x))))(
        uniform(shape)
    )
    assert seen == [list(tile)] * 3
    assert_close(result, 8 * uniform(shape))


def test_ops_loops_and_conditions_survive_json(backend):
    def mixed(x):
        x = jt.loop(0, 8, lambda i, x: jt.cond(i < 6, lambda: x + 1, lambda: x * 2), x * x)
        return jt.loop(0, 2, lambda i, x: x - i, x) / 4

    x = uniform((32, 32))
    program = jt.kernel(mixed, backend=backend).trace(x)
    loaded = jt.Program.from_json(program.to_json(), backend=backend)
    assert loaded.to_json() == program.to_json()
    np.testing.assert_array_equal(loaded(x), program(x))
    assert_close(loaded(x), ((x * x + 6) * 4 - 1) / 4)


def count_trips(stop):
    return jt.loop(0, stop, lambda i, total: total + 1.0, jt.zeros((2, 2)))[0, 0]


def test_trip_counts_from_a_shape(kernel):
    run = kernel(lambda t: (count_trips(t.shape[1] // 32), count_trips(t.shape[0] // 32)))
    assert run(uniform((16, 100))) == (3, 0)


@pytest.mark.parametrize("rank", [1, 2, 3, 4])
def test_trip_counts_from_a_tensor(kernel, rank):
    counts = np.arange(2**rank, dtype=np.int32).reshape((2,) * rank) * 3 - 2
    run = kernel(lambda counts, index: count_trips(jt.read(counts, *index)))
    for index in np.ndindex(counts.shape):
        assert run(counts, index) == max(counts[index], 0)
