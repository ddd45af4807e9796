"""The pass that forms kernels: it splits thin reductions, groups ops, chooses tiles and emits launches."""
