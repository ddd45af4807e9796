"""Checks that need several devices. `test_devices` runs them in a process that has four."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close, uniform

import jtile as jt

X, W = uniform((8, 6)), uniform((6, 6), seed=1)
LENGTHS = np.array([6, 0, 3, 1, 5, 2, 6, 4], np.int32)


@jt.kernel
def ragged_layer(x, w, lengths):
    def row(i, out):
        return out.at[i].set(jt.tanh(jt.view(x, (1, 6), (i, 0), (1, jt.read(lengths, i))) @ w))

    return jt.loop(0, x.shape[0], row, jt.zeros(x.shape))


def in_jax(x, w, lengths):
    return jnp.tanh(jnp.where(jnp.arange(6) < lengths[:, None], x, 0) @ w)


def everything(layer):
    def run(x, w, lengths):
        gradients = jax.grad(lambda x, w: jnp.sum(layer(x, w, lengths) ** 2), (0, 1))(x, w)
        tangent = jax.jvp(lambda w: layer(x, w, lengths), (w,), (w,))[1]
        return (
            layer(x, w, lengths),
            gradients,
            tangent,
            jax.vmap(layer, (None, 0, None))(x, jnp.stack([w, -w]), lengths),
        )

    return jax.jit(run)


EXPECTED = everything(in_jax)(X, W, LENGTHS)
SPECS = P("rows"), P(), P("rows")


def mesh_and_arguments(kind):
    mesh = jax.make_mesh((4,), ("rows",), (kind,))
    return mesh, [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip((X, W, LENGTHS), SPECS)]


def shard_map():
    mesh, args = mesh_and_arguments(AxisType.Auto)
    layer = jax.shard_map(ragged_layer, mesh=mesh, in_specs=SPECS, out_specs=P("rows"))
    jax.tree.map(assert_close, everything(layer)(*args), EXPECTED)
    assert_close(layer(*args), EXPECTED[0])


def gradient_inside_shard_map():
    mesh, args = mesh_and_arguments(AxisType.Explicit)

    def step(x, w, lengths):
        return jax.grad(lambda w: jax.lax.psum(jnp.sum(ragged_layer(x, w, lengths) ** 2), "rows"))(w)

    assert_close(
        jax.jit(jax.shard_map(step, mesh=mesh, in_specs=SPECS, out_specs=P()))(*args), EXPECTED[1][1]
    )


def sharded_under_jit():
    _, args = mesh_and_arguments(AxisType.Auto)
    jax.tree.map(assert_close, everything(ragged_layer)(*args), EXPECTED)


def explicit_mesh():
    mesh, args = mesh_and_arguments(AxisType.Explicit)
    assert_close(ragged_layer(*args), EXPECTED[0])
    with jax.set_mesh(mesh):
        jax.tree.map(assert_close, everything(ragged_layer)(*args), EXPECTED)
        by_row = jax.vmap(lambda x, w, n: ragged_layer(x[None], w, n[None])[0], (0, None, 0))
        assert_close(by_row(*args), EXPECTED[0])


def other_back_ends():
    mesh, args = mesh_and_arguments(AxisType.Auto)
    for backend in ("xla", "interpret"):
        layer = ragged_layer.with_options(backend=backend)
        assert_close(jax.shard_map(layer, mesh=mesh, in_specs=SPECS, out_specs=P("rows"))(*args), EXPECTED[0])


CHECKS = shard_map, gradient_inside_shard_map, sharded_under_jit, explicit_mesh, other_back_ends
