"""Attention, paged caches and a grouped matmul, written in the public language."""

from jtile.nn.dense import attention, paged_attention
from jtile.nn.grouped import grouped_matmul
from jtile.nn.paged import Paged

__all__ = ["Paged", "attention", "grouped_matmul", "paged_attention"]
