import pytest
from gpu.checks import three_checks
from random_programs import generate

import jtile as jt


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 60))]
)
def test_random_program(seed):
    case = generate(seed)
    with three_checks("auto"):
        for trial in range(2):
            case.verify(args := case.inputs(trial), jt.kernel(case.function)(*args))
