import jax
import pytest
from gpu.checks import three_checks
from random_programs import generate

import jtile as jt
from jtile.lowering.gpu import costs, scratch


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 60))]
)
def test_random_program(seed, monkeypatch):
    if seed % 2:  # a device on which even these small programs are tiled, and outgrow shared memory
        monkeypatch.setattr(costs, "_TASK", 2.0)
        monkeypatch.setattr(costs.HopperModel, "workers", 3)
        monkeypatch.setattr(costs.HopperModel, "thread_time", 10.0)
        monkeypatch.setattr(scratch, "SHARED_WORDS", 64)
    case = generate(seed)
    with three_checks("auto"), jax.enable_x64(case.x64):
        for trial in range(2):
            case.verify(args := case.inputs(trial), jt.kernel(case.function)(*args))
