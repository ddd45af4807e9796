"""Loops, conditions and kernel launches: the primitives that hold regions."""
