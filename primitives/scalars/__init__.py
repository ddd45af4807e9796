"""Integer expressions: their nodes, simplifier, prover, public wrapper and JSON form."""
