"""`check=True`."""

import jax
import numpy as np
import pytest
from support import assert_close, uniform

import jtile as jt
from jtile.lowering import pipeline
from jtile.primitives.ops.elementwise import map_p
from jtile.primitives.rewriter import Rewriter

X = uniform((8, 4))
TABLE = np.array([2, 0, 3], np.int32)


def lookup(x, table, n):
    return x[jt.read(table, n)]  # read


def lookup_in_control_flow(x, table, n):
    def trip(i, total):
        return jt.cond(i % 2 == 1, lambda: total + jt.read(table, i), lambda: total)  # read

    return jt.loop(0, n, trip, 0)


def lookup_in_a_test(x, table, n):
    return jt.while_loop(lambda i: jt.read(table, i) != n, lambda i: i + 1, 0)  # read


def window(x, table, n):
    return jt.view(x, (4, 4), (n, 0))  # view


def store(x, table, n):
    return jt.assemble(x, x[:4], (n, 0))  # assemble


def product(x, table, n):
    return x[n * n % 8]  # scalar


def quotient(x, table, n):
    return 12 // n  # scalar


def scattered(x, table, n):
    def trip(i, out):
        return jt.assemble(out, x[:2], (jt.read(table, i) * n, 0))  # trips

    return jt.loop(0, 3, trip, x, parallel=True)


def own(x, table, n):
    jt.check(n < x.shape[0], "rows {} > {}", n, x.shape[0] - 1)  # rows
    return x


@jt.kernel
def unchecked_lookup(x, table, n):
    return lookup(x, table, n)


# The function, a sound argument, a faulty one, and the message.
FAULTS = [
    (lookup, 2, 3, r"read: the index \(3\) lies outside the valid shape \(3\)"),
    (lambda *args: unchecked_lookup(*args), 0, -1, r"read: the index \(-1\)"),
    (lookup_in_control_flow, 3, 9, r"read: the index \(3\)"),
    (lookup_in_a_test, 3, -1, r"read: the index \(3\)"),
    (window, -4, -3, "view: on axis 0 a window of 4 at offset -3 straddles zero"),
    (store, -4, -1, "assemble: on axis 0 a window of 4 at offset -1 straddles zero"),
    (store, 4, 5, r"assemble: valid data of shape \(4, 4\) at \(5, 0\) is clipped by .* \(8, 4\)"),
    (product, 46340, 46341, r"scalar overflow: 46341 \* 46341 does not fit in int32"),
    (quotient, -5, 0, "scalar division of 12 by zero"),
    (scattered, 2, 1, "trips 0 and 2 of a loop with parallel=True write the same place"),
    (own, 7, 8, "rows 8 > 7"),
]


@pytest.mark.parametrize(("fn", "sound", "faulty", "message"), FAULTS)
def test_a_fault_is_named_at_its_line(fn, sound, faulty, message):
    checked = jt.kernel(fn, check=True)
    for _ in range(2):  # JAX dispatches later calls by another route
        np.testing.assert_array_equal(checked(X, TABLE, sound), jt.kernel(fn)(X, TABLE, sound))
        with pytest.raises(jt.CheckError, match=message) as raised:
            checked(X, TABLE, faulty)
        assert raised.value.line.file == __file__
        assert str(raised.value.line).endswith("# " + message.split()[0].rstrip(":"))


def test_every_back_end_checks(kernel):
    with pytest.raises(jt.CheckError, match="clipped"):
        kernel(store, check=True)(X, TABLE, 6)


def test_under_jit_the_message_survives():
    with pytest.raises(Exception, match=r"(?s)CheckError: read: the index \(7\).*test_check.py.*# read"):
        jax.jit(lambda n: jt.kernel(lookup, check=True)(X, TABLE, n) + 1)(7).block_until_ready()


def test_a_checked_kernel_stays_checked_inside_another_and_as_json():
    inner = jt.kernel(lookup, check=True)
    outer = jt.kernel(lambda n: inner(X, TABLE, n) + jt.read(TABLE, 99))
    for run in outer, jt.Program.from_json(outer.trace(0).to_json()):
        assert_close(run(0), X[2] - 1)
        with pytest.raises(jt.CheckError, match=r"index \(5\)"):
            run(5)


def test_overflow_of_64_bit_scalars():
    with jax.enable_x64(True):
        add = jt.kernel(lambda a, b: a + b, check=True)
        assert add(2**63 - 2, 1) == 2**63 - 1
        with pytest.raises(jt.CheckError, match="does not fit in int64"):
            add(2**63 - 1, 1)


def test_what_is_meant_passes():
    @jt.kernel(check=True)
    def sound(x, table, n):
        def trip(i, out):
            return out.at[jt.ds(jt.read(table, i, default=-1), 1)].add(x[:1]).at[0].add(x[1])

        rows = jt.view(x, (16, 4), (0, 0), valid=(n, None))
        return jt.loop(0, 5, trip, x, parallel=True), rows.at[:, 0].set(1.0)

    expected = X.copy()
    expected[TABLE] += X[0]
    expected[0] += 5 * X[1]
    assert_close(sound(X, TABLE, 3)[0], expected)


def test_the_first_pass_to_change_the_result_is_named(monkeypatch):
    class DropsTanh(Rewriter):
        def rewrite(self, eqn):
            return self.operands(eqn) if eqn.primitive is map_p and eqn.label == "tanh" else self.copy(eqn)

    monkeypatch.setattr(pipeline, "skip_covered_init", lambda program: DropsTanh().run(program))
    with pytest.raises(jt.CheckError, match=r"the 'cover' pass changed \d+ element\(s\) of result 1"):
        jt.kernel(lambda x: (x + 1, jt.tanh(x)), check=True)(X)


def test_variants_are_checked_and_compared_with_their_body():
    @jt.kernel(check=True)
    def total(n, slip):
        def two(i, total):
            return total + jt.read(TABLE, i) + jt.read(TABLE, i + slip)

        return jt.loop(0, n, lambda i, total: total + jt.read(TABLE, i), 0, variants={2: two})

    assert total(3, 1) == TABLE.sum()
    with pytest.raises(jt.CheckError, match="a loop's variant changed 1 element"):
        total(3, 2)
    with pytest.raises(jt.CheckError, match=r"read: the index \(3\)"):
        total(3, 3)


def test_rounding_is_not_a_fault():
    @jt.kernel(check=True)
    def chain(a, b):
        with jt.tiles(split_k=4):
            return jt.softmax(a @ b)

    scores = np.exp(uniform((5, 300)).astype(np.float64) @ uniform((300, 7), seed=1))
    assert_close(chain(uniform((5, 300)), uniform((300, 7), seed=1)), scores / scores.sum(1, keepdims=True))


def test_a_message_needs_a_slot_for_each_value():
    with pytest.raises(jt.ArgumentError, match="for each value"):
        jt.kernel(lambda n: jt.check(n > 0, "n is {}"))(1)


def test_exporting_a_checked_kernel_names_the_way_out():
    checked, x = jt.kernel(lambda x, n: x[:n] * 2, check=True), np.ones(4, np.float32)
    with pytest.raises(jt.UnsupportedError, match="check=False"):
        jt.export(checked, x, 3)
    assert jt.export(checked.with_options(check=False), x, 3).call(x, 3).tolist() == [2, 2, 2, 0]
