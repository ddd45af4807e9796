"""Runs one generated program in every way, against the model."""

import contextlib
import os
from unittest import mock

from guard_pages import guarded

import jtile as jt
from jtile.lowering.cpu.machine.target import TARGET_VARIABLE, get_target
from random_programs.generator import generate

TRIALS = 4


def _after_json(case):
    text = jt.kernel(case.function).trace(*case.inputs()).to_json()
    program = jt.Program.from_json(text)
    assert program.to_json() == text, f"the JSON changes when it is loaded\n{case.source}"
    return program


@contextlib.contextmanager
def _fenced(target):
    """Native code for `target`, against guard pages, on memory full of NaNs, with its tiles in reverse."""
    runnable = get_target(target).features <= get_target("host").features
    with guarded(), mock.patch.dict(os.environ, {TARGET_VARIABLE: target if runnable else "host"}):
        yield


def _on(backend):
    return lambda case: jt.kernel(case.function, backend=backend)


# By name, how to make a function that runs a case, and the setting in which to call it.
WAYS = {
    "cpu": (_on("cpu"), contextlib.nullcontext),
    "fenced": (_on("cpu"), lambda: _fenced("host")),
    "avx2": (_on("cpu"), lambda: _fenced("avx2")),
    "interpret": (_on("interpret"), contextlib.nullcontext),
    "xla": (_on("xla"), contextlib.nullcontext),
    "json": (_after_json, contextlib.nullcontext),
}


def examine(seed, way):
    case, (prepare, setting) = generate(seed), WAYS[way]
    with case.costs(), setting():
        run = prepare(case)
        for trial in range(TRIALS):
            case.verify(args := case.inputs(trial), run(*args))
