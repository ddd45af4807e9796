"""Native Sparse Attention (arXiv 2502.11089), written in the public language."""

from jtile.nsa.branches import attention, decode
from jtile.nsa.compression import Compressor, compress, compress_new
from jtile.nsa.config import Config
from jtile.nsa.gates import gate_score, gate_score_simple
from jtile.nsa.selection import block_scores, top_blocks

__all__ = [
    "Compressor",
    "Config",
    "attention",
    "block_scores",
    "compress",
    "compress_new",
    "decode",
    "gate_score",
    "gate_score_simple",
    "top_blocks",
]
