"""The rest of the acceptance cases, and every op, through the three checks."""

import pytest
from attention import test_gate_score as gates
from attention.test_gate_score import test_gate_score, test_gate_score_at_an_odd_size, test_gate_score_simple  # noqa: F401
from attention.test_nn import test_causal, test_gradients, test_grouped_matmul, test_paged_attention  # noqa: F401
from attention.test_nsa_selection import test_top_blocks_of_a_score_row  # noqa: F401
from language.test_matmul import test_batched_case, test_batched_case_as_loops, test_run_time_extents  # noqa: F401
from language.test_ops import test_op_matches_numpy_on_the_box  # noqa: F401
from language.test_scalars import (  # noqa: F401
    test_the_extent_of_a_view,
    test_trip_counts_from_a_shape,
    test_trip_counts_from_a_tensor,
)
from passes.test_paths import (  # noqa: F401
    test_a_sum_of_views_has_one_path_at_each_rank,
    test_top_level_paths_and_segments,
    test_variants_join_the_ranks,
)
from passes.test_pitfalls import (  # noqa: F401
    test_an_empty_loop_does_not_run,
    test_an_extent_of_zero,
    test_an_op_before_a_contraction_leaves_the_padding_out,
    test_casts_and_reductions_keep_the_box,
    test_division_floors,
    test_narrow_floats_accumulate_in_float32,
    test_no_finite_mask_lets_the_future_in,
    test_padding_does_not_leak_through_a_zero_weight,
    test_unrolling_keeps_start_and_step,
    test_unwritten_output_is_what_it_started_as,
    test_vectorising_keeps_the_mask,
)
from test_gpu_cases import compile_gate_score

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", gates.FULL_SIZE, ids=str)
def test_the_gate_score_compiles_at_full_size(case):
    compile_gate_score(*case)
