"""Trains a byte-level language model with Native Sparse Attention, then generates through its paged cache.

It learns from Python's own reference manual, or from a file of yours. It needs `pip install 'jtile[flax]'`.
"""

import argparse
import functools
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jtile import nsa
from jtile.nsa.layer import NativeSparseAttention

# Of the 32 blocks in 1024 bytes, a query attends 6.
CONFIG = nsa.Config(block=16, stride=8, select_block=32, select_count=6, window=64)
BATCH, FEATURES = 2, 128


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norms = nnx.List([nnx.RMSNorm(FEATURES, rngs=rngs) for _ in range(2)])
        self.attention = NativeSparseAttention(
            FEATURES, heads=4, groups=1, head_dim=32, config=CONFIG, rngs=rngs
        )
        self.up = nnx.Linear(FEATURES, 3 * FEATURES, rngs=rngs)
        self.down = nnx.Linear(3 * FEATURES, FEATURES, rngs=rngs)

    def __call__(self, x, decode):
        x += self.attention(self.norms[0](x), decode=decode)
        return x + self.down(nnx.relu(self.up(self.norms[1](x))))


class Model(nnx.Module):
    def __init__(self, layers, rngs):
        self.embed = nnx.Embed(256, FEATURES, embedding_init=nnx.initializers.normal(1), rngs=rngs)
        self.blocks = nnx.List([Block(rngs) for _ in range(layers)])
        self.norm = nnx.RMSNorm(FEATURES, rngs=rngs)
        self.unembed = nnx.Linear(FEATURES, 256, rngs=rngs)

    def __call__(self, tokens, decode=False):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, decode)
        return self.unembed(self.norm(x))


def bits_per_byte(model, batch):
    return optax.softmax_cross_entropy_with_integer_labels(
        model(batch[:, :-1]), batch[:, 1:]
    ).mean() / np.log(2)


@nnx.jit
def train_step(model, optimizer, batch):
    loss, gradients = nnx.value_and_grad(bits_per_byte)(model, batch)
    optimizer.update(model, gradients)
    return loss


def batches(data, length):
    random = np.random.default_rng(0)
    while True:
        yield data[random.integers(0, len(data) - length, (BATCH, 1)) + np.arange(length + 1)]


def train(model, data, steps, length):
    schedule = optax.warmup_cosine_decay_schedule(1e-3, 6e-3, steps // 20, steps, 2e-4)
    updates = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, b2=0.98))
    optimizer = nnx.Optimizer(model, updates, wrt=nnx.Param)
    losses, start = [], time.perf_counter()
    for step, batch in zip(range(1, steps + 1), batches(data, length)):
        losses.append(float(train_step(model, optimizer, batch)))
        is_milestone = step % max(steps // 10, 1) == 0 or step == steps
        if is_milestone or sys.stdout.isatty():
            bar, seconds = "#" * (30 * step // steps), time.perf_counter() - start
            line = f"[{bar:30}] {step:4}/{steps}  {np.mean(losses[-10:]):.2f} bits per byte  {seconds:4.0f} s"
            print(line, end="\n" if is_milestone else "\r", flush=True)
    return losses


def loss_curve(losses, width=60, height=12):
    points = np.array([part.mean() for part in np.array_split(np.array(losses), min(width, len(losses)))])
    levels = np.linspace(points.max(), points.min(), height)
    nearest = np.abs(points - levels[:, None]).argmin(0)
    rows = [f"{level:5.2f} |" + "".join(np.where(nearest == n, "*", " ")) for n, level in enumerate(levels)]
    return "\n".join([*rows, f"{'+':>7}{'-' * len(points)} step {len(losses)}"])


@functools.partial(nnx.jit, donate_argnums=0)  # so that the caches are updated in place
def next_byte(model, tokens, key):
    return jax.random.categorical(key, model(tokens, decode=True)[:, -1:] / 0.7)


def generate(model, prompt, count):
    for block in model.blocks:
        block.attention.init_cache(1, len(prompt) + count)
    tokens, generated = jnp.asarray(prompt[None]), []
    for key in jax.random.split(jax.random.key(0), count):
        tokens = next_byte(model, tokens, key)
        generated.append(tokens.item())
    return generated


def show(title, tokens):
    print(f"\n--- {title} ---\n{bytes(tokens).decode(errors='replace')}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="the file to learn from")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--quick", action="store_true", help="one layer and a few short steps, as a check")
    options = parser.parse_args()
    layers, steps, length, count = (1, 12, 256, 20) if options.quick else (2, options.steps, 1024, 400)
    try:
        text = (
            options.text.read_bytes() if options.text else "\n".join(dict.fromkeys(topics.values())).encode()
        )
    except OSError as error:
        parser.error(str(error))
    if len(text) <= 20 * length or steps < 1:
        parser.error(f"training needs over {20 * length} bytes and a step, but has {len(text)} and {steps}")
    data, held_out = np.split(np.frombuffer(text, np.uint8).astype(np.int32), [len(text) * 19 // 20])

    model = Model(layers, nnx.Rngs(0))
    parameters = sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.Param)))
    print(f"{parameters:,} parameters, {len(data):,} bytes of text, {BATCH} sequences of {length} a step")
    print(loss_curve(train(model, data, steps, length)))
    evaluate = nnx.jit(bits_per_byte)
    losses = [evaluate(model, batch) for _, batch in zip(range(10), batches(held_out, length))]
    print(f"held out: {np.mean(losses):.2f} bits per byte")

    prompt = held_out[-length // 2 :]
    show("the prompt's end", prompt[-200:].tolist())
    show("generated", generate(model, prompt, count))


if __name__ == "__main__":
    main()
