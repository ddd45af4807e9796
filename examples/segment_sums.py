"""Sums of ragged runs of rows. Each segment is a slice with run-time ends, and costs what it holds."""

import numpy as np

import jtile as jt


@jt.kernel
def segment_sums(x, starts):
    def segment(s, out):
        rows = x[jt.read(starts, s) : jt.read(starts, s + 1)]
        return out.at[s].set(jt.sum(rows, 0))

    count = starts.shape[0] - 1
    return jt.loop(0, count, segment, jt.zeros((count, x.shape[1])))


if __name__ == "__main__":
    x, starts = np.arange(20, dtype=np.float32).reshape(10, 2), np.array([0, 3, 3, 10], np.int32)
    print(sums := segment_sums(x, starts))
    np.testing.assert_array_equal(sums, [part.sum(0) for part in np.split(x, starts[1:-1])])
