"""Keeps a float32 matmul with a very long K accurate, by adding up the products of chunks of K.

    c = matmul a[M, 1000000] b      →      c = loop over 62 chunks: c + matmul a[:, chunk] b[chunk]

A back end may then add a chunk's terms in any order, one after another included.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jtile.primitives.control.loop import build_loop
from jtile.primitives.ir import Eqn, Region, Var
from jtile.primitives.ops import elementwise as ew
from jtile.primitives.ops.creation import uniform_like
from jtile.primitives.ops.matmul import matmul_p
from jtile.primitives.ops.windows import window
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int
from jtile.primitives.tensor import Tensor
from jtile.primitives.types import along, replaced

LONG = 1 << 14
XLA_CHUNK = 4096  # XLA may add up a product's terms one by one, with no vector of partial sums
_MOST_CHUNKS = 256  # in one loop; more are summed in nested loops
_ALIGNMENT = 256  # of a chunk's start, which suits packed layouts and a GPU's copies


def chunk_long_products(program: Region, chunk: int) -> Region:
    products = {eqn for eqn in program.walk() if _is_long(eqn)}
    return _Chunker(products, chunk).run(program) if products else program


def _is_long(eqn: Eqn) -> bool:
    is_float32 = eqn.primitive is matmul_p and eqn.outvars[0].aval.dtype == np.float32
    return is_float32 and eqn.invars[0].aval.shape[-1] > LONG


class _Chunker(Rewriter):
    def __init__(self, products: set[Eqn], chunk: int) -> None:
        super().__init__()
        self.products, self.chunk = products, chunk

    def rewrite(self, eqn: Eqn) -> Sequence[Var]:
        return (
            [_product(self.chunk, *self.operands(eqn), **eqn.params)]
            if eqn in self.products
            else self.copy(eqn)
        )


def _product(chunk: int, a: Var, b: Var, **params: Any) -> Var:
    depth, ndim = a.aval.shape[-1], a.aval.ndim
    if depth <= chunk:
        return matmul_p(a, b, **params)
    size = -(-depth // (min(-(-depth // chunk), _MOST_CHUNKS) * _ALIGNMENT)) * _ALIGNMENT

    def add_chunk(number: Int, total: Var) -> list[Var]:
        parts = (
            window(x, replaced(x.aval.shape, axis, size), along(ndim, axis, al.mul(number, size)))
            for x, axis in ((a, ndim - 1), (b, ndim - 2))
        )
        return [ew.add(Tensor(total), Tensor(_product(chunk, *parts, **params))).ir]

    zeros = uniform_like(matmul_p.infer(a.aval, b.aval, **params), 0)
    trips = al.cdiv(al.minimum(a.aval.valid[-1], b.aval.valid[-2]), size)
    return build_loop(trips, [zeros], add_chunk, parallel=False, reason="tiles")[0]
