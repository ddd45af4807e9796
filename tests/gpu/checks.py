"""The three checks of a GPU kernel that need no GPU: interpret it, lower it, and compile it to a cubin."""

import contextlib
import functools
import importlib.util
import os
import re
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental import topologies

from jtile.call import kernel_p
from jtile.lowering.backends import choose_backend
from jtile.lowering.pipeline import stages

ON_HARDWARE = jax.default_backend() == "gpu"
COMPILES_OFFLINE = not ON_HARDWARE and importlib.util.find_spec("jax_cuda13_plugin") is not None
H100 = """
    platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" dnn_version_info { major: 9 }
    gpu_device_info {
        cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
        core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
        threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
        registers_per_core_limit: 65536 registers_per_block_limit: 65536
        shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
        block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
    }
"""


@functools.cache
def on_an_h100():
    devices = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1").devices
    return jax.NamedSharding(jax.sharding.Mesh(devices, ("device",)), jax.P())


def lowered_for_cuda(function, *args):
    where = on_an_h100() if COMPILES_OFFLINE else None
    types = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x), sharding=where), args
    )
    with jax.disable_jit(False):
        staged = jax.jit(lambda *xs: function(*xs), out_shardings=where)
        return staged.trace(*types).lower(lowering_platforms=("cuda",))


def assembler_report(lowered, subject="PTXAS"):
    """What `ptxas` prints, or the `"PTX"`, for the kernels that this process has not compiled before."""
    dump = {f"MOSAIC_GPU_DUMP_{subject}": "1"}
    with tempfile.TemporaryFile("w+") as report, mock.patch.dict(os.environ, dump):
        stdout = os.dup(1)
        os.dup2(report.fileno(), 1)
        try:
            lowered.compile()
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
        report.seek(0)
        return report.read()


def compile_for_hopper(function, *args):
    """The StableHLO of `function` for CUDA. If the compiler is installed, it must spill nothing."""
    lowered = lowered_for_cuda(function, *args)
    if COMPILES_OFFLINE:
        report = assembler_report(lowered)
        assert set(re.findall(r"(\d+) bytes spill", report)) <= {"0"}, report
    return lowered.as_text()


def identity_of(program):
    """Programs are traced anew for each call here, but alike ones need only one compilation."""
    steps = [(eqn.hints, str(getattr(eqn.params.get("fn"), "jaxpr", ""))) for eqn in program.walk()]
    return str(program), *steps


@contextlib.contextmanager
def three_checks(chosen="gpu"):
    """Inside, each kernel call on the back end `chosen` is compiled for Hopper, and then interpreted.

    On a machine with a GPU, it just runs.
    """
    if ON_HARDWARE:
        yield
        return
    from gpu.interpreter import interpreted

    on_host, checked = kernel_p.impl, {}

    def run(*arrays, call):
        program, backend = call.program, call.backend
        if backend != chosen:
            return on_host(*arrays, call=call)
        arrays = [jnp.asarray(x, var.aval.dtype) for x, var in zip(arrays, program.invars)]
        if (key := identity_of(program)) not in checked:
            compile_for_hopper(functools.partial(kernel_p.bind, call=call), *arrays)
            *_, (_, lowered) = stages(program, choose_backend(backend, "cuda")[1].model(), call.name)
            checked[key] = interpreted(lowered)
        with jax.disable_jit(False):
            return checked[key](*arrays)

    with jax.disable_jit(), mock.patch.object(kernel_p, "impl", run):
        yield


def xla_work(stablehlo):
    """The loops and products that are left outside the kernels."""
    return re.findall(r"stablehlo\.(?:while|dot_general|convolution)", stablehlo)
