"""The gate score of Native Sparse Attention: checks jtile's result, and times it beside XLA's."""

import argparse
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

from jtile import nsa

HEADS = 128


@jax.jit
def gate_score_in_xla(x, w1, w2):
    hidden = jax.nn.sigmoid(jnp.dot(x, w1, preferred_element_type=jnp.float32))
    y = jnp.dot(hidden.astype(x.dtype), w2, preferred_element_type=jnp.float32)
    return y.reshape(*x.shape[:2], 3, HEADS).swapaxes(-1, -2)


def gate_score_in_float64(x, w1, w2):
    # A strip of columns at a time, to spare the memory of a float64 copy of w1.
    logits = np.hstack([x[:, 0].astype(float) @ strip.astype(float) for strip in np.array_split(w1, 16, 1)])
    hidden = (1 / (1 + np.exp(-logits))).astype(x.dtype)
    return (hidden.astype(float) @ w2.astype(float)).reshape(-1, 1, 3, HEADS).swapaxes(-1, -2)


def milliseconds(function, *args):
    time.sleep(0.15)  # XLA frees its temporaries after it has returned, which would slow the next call
    start = time.perf_counter()
    function(*args).block_until_ready()
    return 1e3 * (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=7168, help="the model's width h (default: 7168)")
    parser.add_argument("--rows", type=int, default=32, help="the number of tokens (default: 32)")
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16", "float32"])
    options = parser.parse_args()
    width, rows, dtype = options.width, options.rows, jnp.dtype(options.dtype)
    if min(width, rows) < 1:
        parser.error(f"--width and --rows must be positive, not {width} and {rows}")

    shapes = (rows, 1, width), (width, 4 * width), (4 * width, 3 * HEADS)
    print("sigmoid(x @ w1) @ w2 in {}: x {}, w1 {}, w2 {}".format(dtype, *shapes), flush=True)
    random = np.random.default_rng(0).random
    inputs = [((random(shape, np.float32) - 0.5) * 0.2).astype(dtype) for shape in shapes]
    arrays = jax.block_until_ready([jnp.array(x) for x in inputs])

    contenders = {"jtile": nsa.gate_score, "XLA": gate_score_in_xla}
    first_calls = {name: milliseconds(function, *arrays) for name, function in contenders.items()}
    turns = [
        {name: milliseconds(function, *arrays) for name, function in contenders.items()} for _ in range(5)
    ]
    medians = {name: statistics.median(turn[name] for turn in turns) for name in contenders}
    for name, median in medians.items():
        print(
            f"{name:>6}: {median:8.2f} ms a call; the first, which compiles, took {first_calls[name]:.0f} ms"
        )
    print(f"jtile runs at {medians['XLA'] / medians['jtile']:.1f}x the speed of XLA", flush=True)

    expected = gate_score_in_float64(*inputs)
    error = np.linalg.norm(np.asarray(nsa.gate_score(*arrays)) - expected) / np.linalg.norm(expected)
    print(f"relative error against NumPy in float64: {error:.1e}")
    if not error < 1e-3:
        raise SystemExit("the error should be below 1e-3")


if __name__ == "__main__":
    main()
