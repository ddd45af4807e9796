"""jtile: a tile language for JAX."""
