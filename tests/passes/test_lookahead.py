"""Windows that a loop prefetches a trip early."""

import numpy as np
import pytest
from support import assert_close, f64, uniform

import jtile as jt
from jtile.lowering.cpu.machine.costs import CpuModel
from jtile.lowering.pipeline import stages

pytestmark = pytest.mark.plans

PAGES, W = uniform((5, 8, 32)), uniform((32, 16))


def steps(kernel, *args):
    *_, (_, lowered) = stages(kernel.trace(*args).jaxpr, CpuModel(), "kernel")
    return [eqn.params["step"] for eqn in lowered.walk() if eqn.primitive.name == "lookahead"]


def test_a_table_is_read_a_trip_early_however_wild(kernel):
    @kernel
    def total(pages, table):
        def trip(i, total):
            return total / 2 + pages[jt.read(table, i)].fill(0) @ W

        return jt.loop(0, len(table), trip, jt.zeros((8, 16)))

    table = np.array([3, 2**31 - 1, 0, -(2**31), 4], np.int32)
    assert_close(total(PAGES, table), (f64(PAGES[3]) / 16 + PAGES[0] / 4 + PAGES[4]) @ W)
    assert {(isinstance(page, int), *rest) for page, *rest in steps(total, PAGES, table)} == {(False, 0, 0)}


def test_only_products_need_help_with_a_steady_stream():
    def looped(step):
        return jt.kernel(lambda x: jt.loop(0, 5, lambda i, total: step(x[i], total), jt.zeros((8, 8))))

    assert steps(looped(lambda x, total: total / 2 + x @ x.T), PAGES) == [(1, 0, 0)]
    assert steps(looped(lambda x, total: total / 2 + x[:, :8]), PAGES) == []


def test_a_stream_that_leaps_over_pages_needs_help():
    @jt.kernel
    def total(x):
        return jt.loop(0, 5, lambda i, total: total / 2 + x[i, :8], jt.zeros(8))

    assert steps(total, uniform((5, 2048))) == [(1, 0)]


def test_a_window_that_a_carry_places_is_left_alone():
    @jt.kernel
    def chase(pages, table):
        def trip(_, carry):
            page, total = carry
            return jt.read(table, page), total + pages[page].fill(0) @ W

        return jt.loop(0, 3, trip, (0, jt.zeros((8, 16))))[1]

    assert steps(chase, PAGES, np.zeros(5, np.int32)) == []
