"""The acceptance cases, through the three checks. The imported tests take this folder's `backend`."""

import jax
import jax.numpy as jnp
import pytest
from attention import test_gate_score as gates
from gpu.checks import compile_for_hopper, xla_work
from language import test_matmul as matmuls
from language.test_scalars import test_operators_at_run_time, test_ops_loops_and_conditions_survive_json  # noqa: F401
from language.test_views import (  # noqa: F401
    test_a_loop_reads_what_an_earlier_one_wrote,
    test_largest_of_a_view,
    test_ragged_softmax,
)
from passes.test_loops import (  # noqa: F401
    test_buffers_that_swap_places,
    test_cond_gives_the_box_of_the_branch_taken,
    test_while_loop,
)
from passes.test_paths import test_begin_and_end_give_four_paths_at_each_rank  # noqa: F401
from passes.test_pitfalls import (  # noqa: F401
    test_an_in_place_store_does_not_read_its_own_output,
    test_topk_of_infinities,
)

import jtile as jt


@pytest.mark.parametrize("case", [gates.SMALL[1], gates.PACKED[0]], ids=str)
def test_gate_score(backend, case):
    gates.check_gate_score(backend, 128, *case)


def compile_gate_score(b, s, dtype, layout):
    x, *weights = (
        jax.ShapeDtypeStruct(shape, dtype) for shape in [(b, s, 7168), (7168, 28672), (28672, 384)]
    )
    weights = [jax.eval_shape(lambda w: jt.pack(w, layout), w) if layout else w for w in weights]
    assert xla_work(compile_for_hopper(jt.nsa.gate_score.with_options(backend="gpu"), x, *weights)) == []


def test_the_gate_score_at_full_size_leaves_xla_no_work():
    compile_gate_score(32, 2, jnp.float16, None)


@pytest.mark.parametrize("case", matmuls.CASES, ids=str)
def test_a_narrow_twin_of_each_batched_case(kernel, case):
    _, m, k, _, *rest = case
    matmuls.test_batched_case(kernel, (2, m, min(k, 320), 128, *rest))


def test_adding_to_a_single_element(kernel):
    doubled = kernel(lambda x, n: jt.loop(0, n, lambda i, x: x.at[i // 2].add(x[i // 2]), x))
    assert doubled(jnp.ones(3), 3).tolist() == [4, 2, 1]
