"""What `make gpu` runs: the GPU tests and the H100 benchmark, in under 8 minutes.

A fault on a GPU poisons its process, so each risky test, each other file and each benchmark has its own.
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path("tests/gpu")
RISKS = FOLDER / "test_gpu_risks.py"
PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
BENCHMARKS = ("gate", "bmm", "paged", "nsa forward 64k", "nsa forward and backward")
# Seconds from the start, by which each stage must end.
RISKS_END, TESTS_END, BENCHMARKS_END = 80, 220, 470
PROBE = """
import jax
from jtile.lowering.gpu.support import obstacle
raise SystemExit(obstacle() if jax.default_backend() == "gpu" else "JAX finds no GPU; install jtile[cuda]")
"""


def python(arguments, deadline):
    """Whether a Python process succeeded in time, and what it printed."""
    # The checkout comes last, since its folder `jtile` is only a part of the package.
    path = os.pathsep.join([*sys.path[1:], "."])
    environment = {**os.environ, "PYTHONPATH": path, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "env": environment}
    try:
        done = subprocess.run(
            [sys.executable, "-P", *arguments], timeout=deadline - time.monotonic(), **options
        )
    except subprocess.TimeoutExpired:
        return False, "out of time"
    return done.returncode == 0, done.stdout


def stage(commands, deadline, at_once):
    """Runs `commands` and gives those that failed."""
    with ThreadPoolExecutor(at_once) as pool:
        outcomes = zip(commands, pool.map(lambda command: python(command, deadline), commands))
        failed = []
        for command, (succeeded, output) in outcomes:
            print(f"== {'passed' if succeeded else 'FAILED'}: {command[-1]}\n{output}", flush=True)
            failed += [] if succeeded else [command[-1]]
        return failed


def main():
    start, cores = time.monotonic(), min(os.cpu_count(), 16)
    for command in (["-c", PROBE], [*PYTEST, "--collect-only", RISKS]):
        succeeded, output = python(command, start + RISKS_END)
        if not succeeded:
            return output.strip()
    risks = [line for line in output.splitlines() if "::" in line]
    files = [str(path) for path in sorted(FOLDER.glob("test_*.py")) if path != RISKS]
    files.remove(str(FOLDER / "test_gpu_all_cases.py"))
    failed = stage([[*PYTEST, test] for test in risks], start + RISKS_END, cores)
    failed += stage([[*PYTEST, "-m", "", file] for file in files], start + TESTS_END, cores)
    failed += stage([["-m", "benchmarks.h100", rows] for rows in BENCHMARKS], start + BENCHMARKS_END, 1)
    return f"Failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
