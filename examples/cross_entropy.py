"""A fused cross-entropy loss, with no loop: the compiler tiles it and its gradient by rows."""

import jax
import numpy as np

import jtile as jt


@jt.kernel
def cross_entropy(logits, labels):
    chosen = jt.take_along_axis(logits, labels[:, None], 1)
    return jt.mean(jt.logsumexp(logits, 1, keepdims=True) - chosen)


if __name__ == "__main__":
    logits, labels = np.zeros((8, 1000), np.float32), np.arange(8, dtype=np.int32)
    loss, gradient = jax.value_and_grad(cross_entropy)(logits, labels)
    np.testing.assert_allclose(loss, np.log(1000), rtol=1e-6)
    np.testing.assert_allclose(gradient, (1 / 1000 - np.eye(8, 1000)) / 8, atol=1e-7)
    print(f"loss {loss:.3f}")
