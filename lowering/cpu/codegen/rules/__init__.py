"""How each primitive of a Pallas kernel maps to operations on tiles."""

from jtile.lowering.cpu.codegen.rules import arrays, control, masked, products, refs, tile_ops

RULES = {**arrays.RULES, **control.RULES, **masked.RULES, **products.RULES, **refs.RULES, **tile_ops.RULES}
