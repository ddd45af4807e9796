"""Causal linear attention as a chunked scan: heads run in parallel, each carrying a state along."""

import numpy as np

import jtile as jt


@jt.kernel
def linear_attention(q, k, v):
    heads, length, width = q.shape

    def head(h, out):
        def chunk(t, carry):
            state, out = carry
            qc, kc, vc = (jt.fill(x[h, jt.ds(t, 64)]) for x in (q, k, v))
            y = jt.tril(qc @ kc.T) @ vc + qc @ state
            return state + kc.T @ vc, out.at[h, jt.ds(t, 64)].set(y)

        return jt.loop(0, length, chunk, (jt.zeros((width, width)), out), step=64)[1]

    return jt.loop(0, heads, head, jt.zeros(q.shape))


if __name__ == "__main__":
    q, k, v = np.random.default_rng(0).uniform(-1, 1, (3, 4, 300, 32)).astype(np.float32)
    np.testing.assert_allclose(linear_attention(q, k, v), np.tril(q @ k.swapaxes(1, 2)) @ v, atol=1e-3)
    print(linear_attention.explain(q, k, v))
