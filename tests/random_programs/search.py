"""Runs one generated program in every way, against the model."""

import jtile as jt
from random_programs.generator import generate

TRIALS = 4


def _after_json(case):
    text = jt.kernel(case.function).trace(*case.inputs()).to_json()
    program = jt.Program.from_json(text)
    assert program.to_json() == text, f"the JSON changes when it is loaded\n{case.source}"
    return program


# By name, how to make a function that runs a case.
WAYS = {
    "cpu": lambda case: jt.kernel(case.function, backend="cpu"),
    "interpret": lambda case: jt.kernel(case.function, backend="interpret"),
    "xla": lambda case: jt.kernel(case.function, backend="xla"),
    "json": _after_json,
}


def examine(seed, way):
    case = generate(seed)
    with case.costs():
        run = WAYS[way](case)
        for trial in range(TRIALS):
            case.verify(args := case.inputs(trial), run(*args))
