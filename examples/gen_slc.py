"""Ascend's GenSlc operator, spelled out: from compressed attention probabilities to selected blocks."""

import jax.numpy as jnp
import numpy as np

import jtile as jt
from jtile import nsa

WEIGHTS = (1, 2, 2, 2, 1)  # how many strides of each window fall in a block


@jt.kernel
def gen_slc(p, length):
    """The four stages for `p [heads, rows]`, of which `length` tokens fill the first so many rows."""
    heads, rows = p.shape
    present = jt.maximum((length - 32) // 16 + 1, 0)
    transposed = jt.view(p, p.shape, (0, 0), valid=(None, present)).astype(jnp.float32).T

    def block(j, sums):
        # Only the valid rows of the window count, so the last blocks need no mask.
        window = jt.view(transposed, (len(WEIGHTS), heads), (4 * j, 0))
        weighted = window * np.array(WEIGHTS, np.float32)[:, None]
        return jt.assemble(sums, jt.sum(weighted, 0, keepdims=True), (j, 0))

    block_sums = jt.loop(0, jt.cdiv(present, 4), block, jt.zeros((-(-rows // 4), heads), jnp.float32))
    by_head = block_sums.T
    return transposed, block_sums, by_head, jt.sum(by_head, 0)


def main():
    p = np.random.default_rng(0).random((128, 511)).astype(np.float16)
    for length in (8192, 6145, 4097, 4096, 1025):  # all from one compilation
        *_, scores = gen_slc(p, length)
        np.testing.assert_allclose(scores, nsa.block_scores(p, length, lead=0), rtol=1e-5)
        print(f"{length:5} tokens: blocks {nsa.top_blocks(scores, (length + 32) // 64)}")


if __name__ == "__main__":
    main()
