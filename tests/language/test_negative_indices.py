"""Indexing gives JAX's value or an error, and the -1 of a table takes nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jtile as jt

X, TABLE = np.float32([1, 2, 4, 8]), np.int32([2, -1, 0, 3])


def each(entry, start=0):
    """A kernel's function that gives `entry(x, t)` at each `t`."""
    return lambda x, n, table: jt.loop(start, n, lambda t, out: out.at[t].set(entry(x, t)), jt.zeros_like(x))


def countdown(x, n, table):
    return jt.loop(0, 4, lambda _, c: (c[0] - 1, c[1] + x[c[0]]), (n, 0.0))[1]


REFUSED = {
    "previous": each(lambda x, t: x[t - 1]),
    "in a loop of one trip": lambda x, n, table: jt.loop(0, 1, lambda t, _: x[t - 1], 0.0),
    "in a loop of two trips": lambda x, n, table: jt.loop(0, 2, lambda t, _: x[t - 1], 0.0),
    "guarded too weakly": each(lambda x, t: jt.where(t > 0, x[t - 2], 0)),
    "guarded the wrong way": each(lambda x, t: jt.where(t > 0, 0, x[t - 1])),
    "also used unguarded": each(lambda x, t: jt.where(t > 0, y := x[t - 1], 0) + y),
    "from a negative start": each(lambda x, t: x[t], -1),
    "last": lambda x, n, table: x[n - 1],
    "difference": lambda x, n, table: x[n - jt.read(table, 0)],
    "negated": lambda x, n, table: x[-n],
    "stop": lambda x, n, table: x[: n - 1],
    "start": lambda x, n, table: x[n - 1 :],
    "aligned window": lambda x, n, table: x[jt.ds(2 * (n - 1), 2)],
    "set": lambda x, n, table: x.at[n - 1].set(0),
    "through a tensor": lambda x, n, table: x[table[0] - 1],
    "through a count": lambda x, n, table: x[jt.sum(x > 0) - 1],
    "through a condition": lambda x, n, table: x[jt.cond(n > 9, lambda: n, lambda: jt.read(table, 0) - 1)],
    "through a carry": countdown,
    "through a loop's result": lambda x, n, table: x[jt.loop(0, n, lambda _, c: c - 1, 2)],
    "constant array": lambda x, n, table: x[np.array([-1, 0])],
    "constant of JAX": lambda x, n, table: x[jnp.array([-1, 0])],
    "arithmetic of JAX": lambda x, n, table: x[jnp.arange(3) - 1],
    "constant list": lambda x, n, table: x[jt.asarray([0, -2])],
    "constant in set": lambda x, n, table: x.at[np.array([-1])].add(1),
    "constant in take": lambda x, n, table: jt.take(x, np.array([-1])),
    "shifted range": lambda x, n, table: x[jt.arange(4) - 1],
    "shifted table": lambda x, n, table: x[table - 1],
    "relative positions": lambda x, n, table: x[jt.arange(4)[:, None] - jt.arange(4)],
    "length": lambda x, n, table: jt.sum(x[:n]) / len(x[:n]),
    "iteration": lambda x, n, table: sum(x[:n]),
    "unpacking": lambda x, n, table: [*x[:2][:n]],
}


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("name", REFUSED)
def test_refused(name, x64):
    with jax.enable_x64(x64), pytest.raises(jt.BoxError, match="jt.maximum|jt.loop") as caught:
        jt.kernel(REFUSED[name])(X, 4, TABLE)
    assert caught.value.line.file == __file__


def guarded_countdown(x, n, table):
    return jt.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, c[1] + x[c[0] - 1]), (n, 0.0))[1]


def shifted(x, n, table):
    at = jt.arange(4)
    return jt.where(at > 0, x[at - 1], 9)


ACCEPTED = {
    "a loop from 1": (each(lambda x, t: x[t - 1], 1), [0, 1, 2, 4]),
    "cond": (each(lambda x, t: jt.cond(t > 0, lambda: x[t - 1], lambda: 9.0)), [9, 1, 2, 4]),
    "cond on 0": (each(lambda x, t: jt.cond(t == 0, lambda: 9.0, lambda: x[t - 1])), [9, 1, 2, 4]),
    "the first trip": (
        each(lambda x, t: jt.cond(jt.is_loop_begin(t), lambda: 9.0, lambda: x[t - 1])),
        [9, 1, 2, 4],
    ),
    "where around": (each(lambda x, t: jt.where(t > 0, 2 * x[t - 1], 9)), [9, 2, 4, 8]),
    "where around rows": (each(lambda x, t: jt.where(t >= 1, x[:, None][t - 1], 9)[0]), [9, 1, 2, 4]),
    "where within": (each(lambda x, t: x[jt.where(t > 0, t - 1, 3)]), [8, 1, 2, 4]),
    "where by one": (each(lambda x, t: x[jt.where(t > 0, t - 1, t)]), [1, 1, 2, 4]),
    "where as a marker": (each(lambda x, t: x[jt.where(t > 1, t, -1)]), [0, 0, 4, 8]),
    "maximum": (each(lambda x, t: x[jt.maximum(t - 1, 0)]), [1, 1, 2, 4]),
    "remainder": (each(lambda x, t: x[(t - 1) % 4]), [8, 1, 2, 4]),
    "abs": (each(lambda x, t: x[abs(t - 2)]), [4, 2, 1, 2]),
    "view": (each(lambda x, t: jt.view(x, 1, t - 1)[0]), [0, 1, 2, 4]),
    "backwards": (lambda x, n, table: each(lambda x, t: x[n - 1 - t])(x, n, table), [8, 4, 2, 1]),
    "a quotient": (lambda x, n, table: each(lambda x, t: x[t // (n // 2)])(x, n, table), [1, 1, 2, 2]),
    "cond on an argument": (lambda x, n, table: jt.cond(n > 0, lambda: x[n - 1], lambda: 0.0), 8),
    "while": (guarded_countdown, 15),
    "a negative constant": (lambda x, n, table: x[:n][-1] + x[np.array(-2)] + x[jt.ds(-1, 1)][0], 20),
    "a table": (lambda x, n, table: x[table], [4, 0, 1, 8]),
    "a table's entry": (lambda x, n, table: x[table[1]] + x[jt.read(table, 1)], 0),
    "a constant table's entry": (lambda x, n, table: x[jt.read(jt.asarray(TABLE), n // 4)], 0),
    "the best": (lambda x, n, table: x[jt.argmax(x[:n])], 8),
    "a range from 1": (lambda x, n, table: x[jt.arange(4)[1:] - 1], [1, 2, 4]),
    "where around an array": (shifted, [9, 1, 2, 4]),
    "maximum of an array": (lambda x, n, table: x[jt.maximum(table - 1, 0)], [2, 1, 1, 4]),
    "a fill value": (lambda x, n, table: jt.take(x, jt.arange(2) - 1, fill_value=9), [9, 1]),
    "a row's length": (lambda x, n, table: len(x.reshape(2, 2)[n // 4]), 2),
}


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("name", ACCEPTED)
def test_accepted(name, x64):
    function, expected = ACCEPTED[name]
    with jax.enable_x64(x64):
        assert jt.kernel(function)(X, 4, TABLE).tolist() == expected


def test_a_bool_is_no_index():
    with pytest.raises(jt.DTypeError, match="a bool is not an index"):
        jt.kernel(lambda x, n: x[n > 0])(X, 1)
