"""Runs one generated program in every way, against the model."""

import jtile as jt
from random_programs.generator import generate

TRIALS = 4


def runners(case):
    """By name, ways to make a function that runs `case`."""
    return {
        backend: lambda backend=backend: jt.kernel(case.function, backend=backend)
        for backend in ("cpu", "interpret", "xla")
    }


def examine(seed, way):
    case = generate(seed)
    with case.costs():
        run = runners(case)[way]()
        for trial in range(TRIALS):
            case.verify(args := case.inputs(trial), run(*args))


WAYS = tuple(runners(None))
