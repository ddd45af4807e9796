"""How each primitive of a Pallas kernel maps to operations on tiles."""

from jtile.lowering.cpu.rules import arrays, control, products, refs, tile_ops

RULES = {**arrays.RULES, **control.RULES, **products.RULES, **refs.RULES, **tile_ops.RULES}
