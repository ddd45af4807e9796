"""A 3×3 convolution. Peers may take the image in whichever layout suits them."""

import jax.numpy as jnp
from jax import lax

import jtile as jt
from benchmarks import pytorch
from benchmarks.goals import faster
from benchmarks.harness import Call, Row, Workload, size_of, uniform, xla

NUMBERS = {"NCHW": ("NCHW", "OIHW", "NCHW"), "NHWC": ("NHWC", "HWIO", "NHWC")}


def in_xla(layout, x, w):
    options = dict(dimension_numbers=NUMBERS[layout], preferred_element_type=jnp.float32)
    return xla(lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", **options), x, w)


def in_torch(torch, x, w):
    x, w = (tensor.contiguous(memory_format=torch.channels_last) for tensor in (x, w))
    return lambda: torch.nn.functional.conv2d(x, w, padding=1)


def convolution(batch, channels, side, dtype, layout):
    x, w = uniform((batch, channels, side, side), dtype), uniform((channels, channels, 3, 3), dtype)
    operands = {"NCHW": (x, w), "NHWC": (x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0))}
    peers = {f"xla {name}": in_xla(name, *operands[name]) for name in (layout, *NUMBERS)}
    kernel = jt.kernel(lambda x, w: jt.conv2d(x, w, padding=1, layout=layout))
    flops = 2 * x.size * channels * 9
    peers |= pytorch.peer(in_torch, x, w)
    return Workload(Call(kernel, *operands[layout]), peers, bytes=size_of(x, w), flops=flops, dtype=dtype)


ROWS = [
    Row(
        f"conv {batch}x{channels}x{side}x{side} {dtype} {layout}",
        convolution,
        (batch, channels, side, dtype, layout),
        [faster(goal)],
    )
    for batch, channels, side in ((8, 64, 56), (5, 61, 53))
    for dtype, goal in (("float32", 1), ("bfloat16", 1.6))
    for layout in NUMBERS
]
