"""Several devices, several processes, and programs that outlive their process."""

import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from processes import run_python
from support import assert_close, uniform

import jtile as jt

EXAMPLE = Path(__file__).parents[2] / "examples" / "sharded_gate_score.py"


def test_on_four_devices():
    code = "import on_devices\nfor check in on_devices.CHECKS: check()\nprint(len(on_devices.CHECKS))"
    assert run_python(code, JAX_NUM_CPU_DEVICES="4") == "5"


def test_the_example_in_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, EXAMPLE, "--coordinator", address, "--process"]
    processes = [subprocess.Popen([*command, number], stdout=subprocess.PIPE, text=True) for number in "01"]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert [output.count("2 local shards") for output in outputs] == [4, 4]


@jt.kernel(static_argnames="power")
def sum_of_powers(x, count, power):
    return jt.loop(0, count, lambda i, total: total + jt.fill(x[i]) ** power, jt.zeros(x.shape[1:]))


def gradient(x, count):
    return jax.grad(lambda x: sum_of_powers(x, count, 2).sum())(x)


def test_exported_kernels_and_gradients_run_in_a_fresh_process(tmp_path):
    spec = jax.ShapeDtypeStruct((3, 2), np.float32)
    (tmp_path / "kernel").write_bytes(jt.export(sum_of_powers, spec, 0, power=3).serialize())
    (tmp_path / "gradient").write_bytes(jt.export(gradient, spec, 0).serialize())
    code = f"""
import pathlib, jax, jtile, numpy as np
for name in ("kernel", "gradient"):
    exported = jax.export.deserialize(bytearray(pathlib.Path({str(tmp_path)!r}, name).read_bytes()))
    print(exported.call(np.arange(6, dtype=np.float32).reshape(3, 2), 2).ravel().tolist())"""
    assert run_python(code).splitlines() == ["[8.0, 28.0]", "[0.0, 2.0, 4.0, 6.0, 0.0, 0.0]"]


def test_an_exported_kernel_can_be_differentiated():
    x = uniform((3, 2))
    exported = jax.export.deserialize(jt.export(sum_of_powers, x, 0, 2).serialize(vjp_order=1))
    assert_close(jax.grad(lambda x: exported.call(x, 3).sum())(x), 2 * x)


def test_a_gradient_runs_from_the_compilation_cache(tmp_path):
    code = f"""
import jax, numpy as np
from {__name__} import gradient
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
result = jax.jit(gradient)(np.ones((3, 1), np.float32), 2)
print(np.ravel(result), "/jax/compilation_cache/cache_misses" in events)"""
    cache = dict(JAX_COMPILATION_CACHE_DIR=str(tmp_path), JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
    assert [run_python(code, **cache) for _ in range(2)] == ["[2. 2. 0.] True", "[2. 2. 0.] False"]


def test_symbolic_shapes_are_refused():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 2"), np.float32)
    with pytest.raises(jt.ShapeError, match=r"\(rows, 2\) is symbolic; pad"):
        jt.export(sum_of_powers, rows, 0, 2)
    with pytest.raises(jt.ShapeError, match="rows is symbolic; pad"):
        jt.export(jax.vmap(jt.exp), rows)
    with pytest.raises(jt.DTypeError, match="export takes a kernel"):
        jt.export("sum_of_powers", rows)
