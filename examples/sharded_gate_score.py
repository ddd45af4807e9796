"""The gate score and its gradient on a 2 x 2 mesh of CPU devices, split by batch and by tensor parallelism.

Alone it makes four devices. To join two processes of two devices each, start it twice, with
`--coordinator 127.0.0.1:PORT` and `--process 0` or `--process 1`.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jtile import nsa

BATCH, WIDTH, HEADS = 8, 128, 16
# Each device has some sequences, some columns of w1, and the rows of w2 that go with them.
SPECS = P("batch"), P(None, "model"), P("model")


def on_each_device(x, w1, w2):
    return jax.lax.psum(nsa.gate_score(x, w1, w2), "model")


def in_plain_jax(x, w1, w2):
    return (jax.nn.sigmoid(x @ w1) @ w2).reshape(BATCH, 1, 3, HEADS).swapaxes(2, 3)


def loss_and_gradients(gate_score):
    return jax.jit(jax.value_and_grad(lambda *args: jnp.sum(gate_score(*args) ** 2), (0, 1, 2)))


def start_devices():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    parser.add_argument("--process", type=int, choices=(0, 1), default=0)
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 2 if options.coordinator else 4)
    if options.coordinator:
        jax.distributed.initialize(
            options.coordinator,
            num_processes=2,
            process_id=options.process,
            coordinator_bind_address=options.coordinator,
            cluster_detection_method="deactivate",
        )
    return Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("model", "batch"))


def main():
    mesh = start_devices()
    random = np.random.default_rng(0).uniform
    shapes = (BATCH, 1, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, 3 * HEADS)
    inputs = [random(-0.1, 0.1, shape).astype(np.float32) for shape in shapes]
    arrays = [
        jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__)
        for x, spec in zip(inputs, SPECS)
    ]

    sharded = jax.shard_map(on_each_device, mesh=mesh, in_specs=SPECS, out_specs=P("batch"))
    results = jax.tree.leaves(loss_and_gradients(sharded)(*arrays))
    expected = jax.tree.leaves(loss_and_gradients(in_plain_jax)(*inputs))

    for name, result, whole in zip(("loss", "d x", "d w1", "d w2"), results, map(np.asarray, expected)):
        shards = result.addressable_shards
        error = max(np.abs(shard.data - whole[shard.index]).max() for shard in shards) / np.abs(whole).max()
        print(f"{name:>5}: {len(shards)} local shards of {shards[0].data.shape}, relative error {error:.0e}")
        if not error < 1e-4:
            raise SystemExit("the error should be below 1e-4")


if __name__ == "__main__":
    main()
