"""A short, fixed share of the search that `make fuzz` runs long."""

import numpy as np
import pytest
from random_programs import generate
from random_programs.search import WAYS, examine

pytestmark = pytest.mark.plans


@pytest.mark.parametrize("seed", range(24))
def test_random_program(seed):
    examine(seed, list(WAYS)[seed % len(WAYS)])


def test_the_model_notices_a_wrong_element():
    caught = 0
    for seed in range(10):
        case = generate(seed, smooth=True, statements=2)
        args = case.inputs()
        results = [np.array(x, np.float32) for x in case.reference(*args)]
        case.verify(args, results)
        results[0].flat[:1] = np.nan_to_num(results[0].flat[:1], posinf=0, neginf=0) * 1.001 + 0.001
        try:
            case.verify(args, results)
        except AssertionError:
            caught += 1
    assert caught >= 9
