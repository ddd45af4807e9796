"""The IR: scalars, tensor types, and every op with its rules."""

from jtile.primitives.control import launch, loop, while_loop  # noqa: F401  (each registers its primitives)
from jtile.primitives.ops import conv, joins, methods, softmax, sorting  # noqa: F401
