"""Runs jtile's GPU kernels in Mosaic GPU's interpreter, which watches TMA, barriers and `wgmma` for races.

That interpreter cannot run the inline code of `lowering/gpu/device.py`, so a model of it is here. The model
checks every address, and watches for races between single threads, which the interpreter takes as one.
"""

import contextlib
import functools
import inspect
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src import callback, dispatch
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret, shared_memory
from jax.experimental import io_callback
from jax.experimental.pallas import mosaic_gpu as plgpu

from jtile.lowering.gpu.launches import GpuLauncher

ALL_THREADS = -2
# The MLIR functions that `lax` knows by another name.
LIBRARY = {
    "powf": lax.pow,
    "log2": jnp.log2,
    "roundeven": jnp.rint,
    "round": functools.partial(lax.round, rounding_method=lax.RoundingMethod.AWAY_FROM_ZERO),
}


def threads_of(places):
    """Which thread holds each element of a vector."""
    if not places.shape:
        return np.array(ALL_THREADS)
    rows, columns = np.indices(places.shape)
    return rows % 4 * 32 + columns % 32


class Watched:
    """A flat buffer, with who last read and wrote each element, and between which barriers."""

    def __init__(self, content):
        self.content = content
        self.block, self.write_time, self.writer, self.read_time, self.reader = np.full(
            (5, content.size), -1, np.int32
        )
        self.latest_read = np.array(-1)

    def unsettled(self, places, block, time, threads):
        """Where another thread has written, and nothing has ordered the two since."""
        elsewhere = (self.block[places] != -1) & (self.block[places] != block)
        return elsewhere | ((self.write_time[places] == time) & (self.writer[places] != threads))

    def read(self, places, block, time):
        """Kernels may read garbage beyond a box, so a racing read is no error, but it gives garbage."""
        assert ((places >= 0) & (places < self.content.size)).all(), "a read outside its array"
        threads, values = threads_of(places), np.array(self.content[places])
        values.view(f"i{values.itemsize}")[self.unsettled(places, block, time, threads)] = -3
        self.read_time[places], self.reader[places], self.latest_read = time, threads, places
        return values

    def write(self, places, values, block, time):
        wanted = places >= 0
        updates = (
            np.zeros_like(wanted) if self.latest_read.shape != places.shape else self.latest_read == places
        )
        places, threads = places[wanted], threads_of(places)[wanted]
        assert (places < self.content.size).all(), "a write outside its array"
        assert len(set(places.tolist())) == len(places), "two threads write one element"
        assert not self.unsettled(places, block, time, threads).any(), "a write races with a write"
        is_read = (self.read_time[places] == time) & (self.reader[places] != threads)
        assert not (is_read & ~updates[wanted]).any(), "a write races with a read"
        self.content[places] = values[wanted]
        self.block[places], self.write_time[places], self.writer[places] = block, time, threads

    def add(self, places, values, block, time):
        """Atomic additions race with nothing but plain writes."""
        wanted = places >= 0
        assert not self.unsettled(places[wanted], block, time, threads_of(places)[wanted]).any(), "a race"
        np.add.at(self.content, places[wanted], values[wanted])


class Device:
    """The inline code, as callbacks. Blocks run one after another, so one clock serves them all."""

    def __init__(self):
        self.time, self.block = 0, None

    def watched(self, key, block):
        if block != self.block:
            self.time, self.block = self.time + 1, block
        buffer = gpu_callbacks._get_shared_memory().mem[gpu_callbacks.HostAllocationKey.from_array(key)]
        if not hasattr(buffer, "watched"):
            buffer.watched = Watched(buffer.content)
        return buffer.watched

    def gather(self, token, block, key, places):
        return token, self.watched(key, int(block)).read(np.asarray(places), self.block, self.time)

    def scatter(self, token, block, key, places, values):
        self.watched(key, int(block)).write(np.asarray(places), np.asarray(values), self.block, self.time)
        return (token,)

    def accumulate(self, token, block, key, places, values):
        self.watched(key, int(block)).add(np.asarray(places), np.asarray(values), self.block, self.time)
        return (token,)

    def barrier(self, token, _):
        self.time += 1
        return (token,)


DEVICE = Device()


def inline_code(interpreter, eqn, token, get_operands):
    code, operands = eqn.params["mgpu_fn"], get_operands()
    results = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in eqn.outvars]
    options = inspect.getclosurevars(code).nonlocals
    if code.__name__ == "bitcast":
        return token, [lax.bitcast_convert_type(*operands, results[0].dtype)]
    if code.__name__ == "rounded":
        return token, [getattr(lax, options["name"])(*operands)]
    if code.__name__ == "library":
        name = options["name"]
        return token, [(LIBRARY.get(name) or getattr(lax, name))(*operands)]
    [block] = interpreter.mesh_location.cluster_coords
    types = (gpu_callbacks.TOKEN_SHAPE_DTYPE, *results)
    model = DEVICE.accumulate if options.get("add") else getattr(DEVICE, code.__name__)
    token, *values = io_callback(model, types, token, block, *operands)
    return token, values


def call_on_numpy(*args, callback, **_):
    """JAX would copy each argument to a device first, which is most of the interpreter's time."""
    return [np.asarray(x) for x in callback(*map(np.array, args))]


@contextlib.contextmanager
def interpreting():
    """Index arithmetic is 64 bits wide, also on the threads that XLA runs callbacks on."""
    params, before = plgpu.InterpretGPUParams(detect_races=True), jax.enable_x64.get_global()
    with (
        jax.enable_x64(True),
        plgpu.force_gpu_interpret_mode(params),
        mock.patch.object(callback, "io_callback_impl", call_on_numpy),
        mock.patch.object(shared_memory, "_to_int", lambda x: x.item() if type(x) is np.ndarray else x),
        mock.patch.object(jaxpr_interpret.JaxprInterpreter, "_interpret_inline_mgpu_p", inline_code),
    ):
        jax.config.update("jax_enable_x64", True)
        try:
            yield
            jax.effects_barrier()
            assert not (gpu_callbacks._races and gpu_callbacks._races.races_found), "a race"
        finally:
            jax.config.update("jax_enable_x64", before)
            gpu_callbacks.reset_gpu_interpret_mode_state()
            dispatch.runtime_tokens.clear()


def interpreted(program):
    """A function that runs a program that has been through the GPU's passes."""
    # The code runs only a few times, so XLA need not work hard on it; and it must not skip a rounding.
    options = {"xla_backend_optimization_level": 0, "xla_allow_excess_precision": False}
    function = jax.jit(lambda *arrays: GpuLauncher().run(program, *arrays), compiler_options=options)

    def run(*arrays):
        with interpreting():
            return jax.block_until_ready(function(*arrays))

    return run
