"""Native Sparse Attention (arXiv 2502.11089), written in the public language."""

from jtile.nsa.gates import gate_score, gate_score_simple

__all__ = ["gate_score", "gate_score_simple"]
