"""Nothing that happens to the process, or that its CPU lacks, makes a kernel kill it."""

import gc
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from processes import run_python

import jtile as jt
from jtile.lowering.cpu.machine.target import ABILITIES, get_target

INTERRUPTED = """
import os, signal, threading, time
import jax, jax.numpy as jnp, numpy as np, jtile as jt
kernel = jt.kernel(lambda x: x + 1)
def model(x):
    for i in range(40):  # so that XLA takes a moment
        x = jnp.sort(jnp.sin(x + i))
    return kernel(x)
x = np.ones(8, np.float32)
lowered = jax.jit(model).lower(x)
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    lowered.compile()(x).block_until_ready()
    time.sleep(5)
except KeyboardInterrupt:
    print("interrupted")
assert np.allclose(jax.jit(model)(x), jax.jit(lambda x: model(x))(x))
"""


def test_ctrl_c_while_xla_compiles_is_neither_lost_nor_fatal():
    assert run_python(INTERRUPTED) == "interrupted"


def executable_bytes():
    lines = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
    spans = (fields[0].split("-") for fields in lines if len(fields) == 5 and "x" in fields[1])
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_code_is_freed_with_its_executable():
    def run(numbers):
        x = np.ones(4, np.float32)
        kernels = [jt.kernel(lambda x, n=n: x + n) for n in numbers]
        assert [int(kernel(x)[0]) for kernel in kernels] == [n + 1 for n in numbers]
        return executable_bytes()

    jax.clear_caches()
    gc.collect()
    before = executable_bytes()
    assert run(range(20)) >= before + 20 * 4096
    jax.clear_caches()
    gc.collect()
    assert executable_bytes() <= before


ON_ANOTHER_CPU = """
import numpy as np, jtile as jt
x = np.linspace(0, 1, 320, dtype=np.float32).reshape(8, 40)
result = jt.kernel(lambda x: jt.exp(x).astype("float16") @ x.T.astype("float16"))(x)
print(np.allclose(result, np.einsum("ik,jk", np.exp(x), x), rtol=1e-2))
"""
QEMU = shutil.which("qemu-x86_64-static") or shutil.which("qemu-x86_64")


@pytest.mark.skipif(not QEMU or not get_target("host").is_x86, reason="needs qemu-user on x86-64")
@pytest.mark.parametrize("cpu", ["Skylake-Server", "Haswell,-fma,-f16c"])  # qemu has no AVX-512
def test_a_cpu_with_hidden_features(cpu, monkeypatch):
    monkeypatch.delenv("JTILE_CPU_TARGET", raising=False)
    command = [QEMU, "-cpu", cpu, sys.executable, "-c", ON_ANOTHER_CPU]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    if "jaxlib was built using" in done.stderr:
        pytest.skip("this JAX refuses the CPU itself")
    assert (done.returncode, done.stdout.strip()) == (0, "True"), done.stderr[-2000:]


def needs(function, dtype):
    x = np.ones((32, 32), jax.numpy.dtype(dtype))
    text = jt.export(jt.kernel(function), x).mlir_module()
    mask = int(text.split("launch = dense<[")[1].split(",")[0])
    return {name for bit, name in enumerate(ABILITIES) if mask >> bit & 1}


def test_an_export_needs_its_system_and_only_the_features_that_it_uses():
    plain = needs(lambda x: x @ x, "float32")
    assert sys.platform in plain and not plain & {"avx512bf16", "avx512vnni", "avx512vbmi"}
    assert ("avx512bf16" in needs(lambda x: x @ x, "bfloat16")) == get_target().has_bf16_dot
