"""jtile: a tile language for JAX. Write loops over views with run-time lengths; get native kernels."""

# ruff: noqa: F401, F403

from jtile import batching, differentiation  # these register the rules of JAX's transformations
from jtile.exporting import export
from jtile.gradient import with_gradient
from jtile.kernels import Kernel, kernel
from jtile.lowering.cpu.call import pallas_call
from jtile.ops import *
from jtile.primitives.control.loop import is_loop_begin, is_loop_end, powers_of_2
from jtile.primitives.errors import (
    ArgumentError,
    BoxError,
    CheckError,
    DTypeError,
    Error,
    FormatError,
    ShapeError,
    TraceError,
    UnsupportedError,
)
from jtile.primitives.hints import tiles
from jtile.primitives.ir import fuse
from jtile.primitives.ops.indexing import ds
from jtile.primitives.ops.packing import Packed
from jtile.primitives.ops.softmax import SoftmaxState
from jtile.primitives.ops.windows import check
from jtile.primitives.scalars.scalar import Scalar, symbol
from jtile.primitives.tensor import Tensor
from jtile.program import Program
from jtile.reports.explanation import Explanation
from jtile.reports.plans import Plans, explain
from jtile.reports.profile import Profile, profile
from jtile.tuning.search import tune

# isort: split
from jtile import nn, nsa  # written in the language above
