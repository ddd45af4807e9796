"""What goes to XLA, what TMA may fetch, and that the checks themselves can fail."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu.checks import (
    COMPILES_OFFLINE,
    ON_HARDWARE,
    assembler_report,
    compile_for_hopper,
    lowered_for_cuda,
    xla_work,
)
from support import assert_close, f64, uniform

import jtile as jt
from jtile.lowering.gpu import support
from jtile.lowering.gpu.tma import as_matrix, find_windows
from jtile.reports.kernels import launches


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.skipif(not COMPILES_OFFLINE, reason="no cubins here; `make gpu-checks` installs the compiler")
def test_the_compiler_takes_a_kernel_with_any_name():
    def add_one(x):
        return x + 1

    add_one.__name__ = 'a "strange" name\n/ü'
    report = assembler_report(lowered_for_cuda(jt.kernel(add_one, backend="gpu"), array(300)))
    assert "for 'sm_90a'" in report and "0 bytes spill stores" in report


def test_an_array_of_over_2_to_the_31_elements_compiles():
    def last_rows(x, row):
        return jt.assemble(x, jt.softmax(jt.view(x, (4, 4096), (row, 0))), (row, 0))

    kernel, x = jt.kernel(last_rows, backend="gpu"), array(600_000, 4096)
    assert "mosaic_gpu" in compile_for_hopper(kernel, x, 1)


def test_wide_addresses_give_the_same_values(kernel, monkeypatch):
    monkeypatch.setattr("jtile.lowering.gpu.launches._NARROW_INDICES", 0)
    a, b = uniform((8, 128), jnp.bfloat16), uniform((128, 64), jnp.bfloat16, seed=1)
    best = kernel(lambda a, b, n: jt.cumsum(jt.topk(jt.view(a @ b, (8, 60), (0, n)), 3)[0], 1))(a, b, 4)
    assert_close(best, np.cumsum(-np.sort(-f64(a) @ f64(b[:, 4:]))[:, :3], 1))


LEFT_TO_XLA = {
    "cuDNN": (lambda x, w: jt.relu(jt.conv2d(x, w)), array(8, 64, 56, 56), array(64, 64, 3, 3)),
    "large matmul": (jt.matmul, array(2048, 2048), array(2048, 2048)),
    "float32 matmul": (jt.matmul, array(8, 4096, dtype="float32"), array(4096, 64, dtype="float32")),
    "sort": (jt.sort, array(64, 4096)),
    "gather": (lambda x, at: x[at], array(4096, 256), array(512, dtype="int32")),
}


@pytest.mark.parametrize("reason", LEFT_TO_XLA)
def test_xla_gets_whole_ops_and_explain_says_why(reason):
    fn, *args = LEFT_TO_XLA[reason]
    kernel = jt.kernel(fn, backend="gpu")
    [report] = (report for report in kernel.explain(*args).kernels if report.backend == "xla")
    assert reason in report.notes[0] and report.grid == ()
    assert "stablehlo.while" not in xla_work(compile_for_hopper(kernel, *args))


def test_gpu_refuses_what_auto_leaves_to_xla():
    def count_bits(x):
        return jt.map(jax.lax.population_count, x)

    x = array(300, dtype="int32")
    with pytest.raises(jt.UnsupportedError, match=r"(?s)cannot compute `population_count`.*'auto'.*jt\.map"):
        compile_for_hopper(jt.kernel(count_bits, backend="gpu"), x)
    assert "`population_count`" in str(jt.kernel(count_bits).trace(x).explain("cuda"))
    assert "mosaic_gpu" not in compile_for_hopper(jt.kernel(count_bits), x)


def test_other_gpus_get_xla(monkeypatch):
    ampere = types.SimpleNamespace(platform="gpu", compute_capability="8.0", device_kind="NVIDIA A100")
    monkeypatch.setattr(jax, "local_devices", lambda: [ampere])
    assert jt.kernel(jt.exp).trace(array(8)).explain("cuda").backend == "xla"
    with pytest.raises(jt.UnsupportedError, match="Hopper.*A100"):
        support.launcher()


# Operands made from `x [4, 128, 2, 128]` at the run-time `i`, and whether TMA may fetch them.
OPERANDS = {
    "a page of one head": (lambda x, i: x[i, :64, 1], True),
    "transposed": (lambda x, i: x[i, :, 0].T, True),
    "reshaped": (lambda x, i: jt.view(x.reshape(512, 256), (64, 64), (8 * i, 64 * i)), True),
    "any row": (lambda x, i: jt.view(x.reshape(512, 256), (64, 64), (4 * i, 0)), False),
    "any column": (lambda x, i: jt.view(x.reshape(512, 256), (64, 64), (0, 32 * i)), False),
    "short rows": (lambda x, i: x.reshape(4096, 32)[:64], False),
    "strided": (lambda x, i: x[i, :, 0, ::2], False),
    "computed": (lambda x, i: x[i, :, 0] * 2, False),
}


@pytest.mark.parametrize("name", OPERANDS)
def test_tma_is_used_only_where_proved(name):
    make, expected = OPERANDS[name]

    def product(x, i):
        with jt.fuse():
            left = make(x, i)
            return left @ jt.ones((left.shape[1], 8), left.dtype)

    plan = jt.kernel(product, backend="gpu").explain(array(4, 128, 2, 128), 1)
    body = launches(plan.lowered)[-1].params["body"]
    [eqn] = (eqn for eqn in body.walk() if eqn.primitive.name == "matmul")
    matrix = as_matrix(find_windows(body), eqn.invars[0], [0])
    assert bool(matrix and matrix.is_aligned) == expected


def test_hints_set_the_tiles_and_the_buffers(kernel):
    @kernel
    def product(a, b):
        with jt.tiles(cube=(8, 64, 32), split_k=2, buffers=2):
            return a @ b

    a, b = uniform((8, 384), jnp.bfloat16), uniform((384, 64), jnp.bfloat16, seed=1)
    assert product.explain(a, b).kernels[0].tiles == (192, 32)
    assert_close(product(a, b), f64(a) @ f64(b))


@pytest.mark.skipif(ON_HARDWARE, reason="only the interpreter finds races")
@pytest.mark.parametrize("fault", ["barrier", "alignment"])
def test_the_checks_notice_a_fault_in_the_emitter(kernel, monkeypatch, fault):
    from jtile.lowering.gpu import device, tma

    target = {
        "barrier": (device, "barrier", lambda: None),
        "alignment": (tma.Matrix, "is_aligned", True),
    }
    monkeypatch.setattr(*target[fault])

    @kernel
    def product(a, b, row):
        with jt.fuse():
            return jt.flip(-a @ jt.view(b, (64, 64), (row, 0)), 1)

    a, b = uniform((8, 64), jnp.bfloat16), uniform((80, 64), jnp.bfloat16, seed=1)
    with pytest.raises((AssertionError, jax.errors.JaxRuntimeError), match=r"(?i)race|relative error"):
        assert_close(product(a, b, 3), np.flip(-f64(a) @ f64(b[3:67]), 1))


@pytest.mark.slow
def test_tuning_keeps_the_result(kernel, tmp_path):
    a, b = uniform((8, 256), jnp.bfloat16), uniform((256, 128), jnp.bfloat16, seed=1)
    tuned = jt.tune(kernel(jt.matmul), a, b, cache_dir=tmp_path, candidates=2, progress=False)
    assert_close(tuned(a, b), f64(a) @ f64(b))
    assert any((tmp_path / "tuning").iterdir())
