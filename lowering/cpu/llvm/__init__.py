"""A light builder of LLVM IR as text, with vectors, constant folding and structured control flow.

Index arithmetic mixes Python ints with `Value`s, so what is known at compile time never reaches the IR.
"""

# ruff: noqa: F401

from jtile.lowering.cpu.llvm.builder import Builder, Module
from jtile.lowering.cpu.llvm.values import (
    BF16,
    F16,
    F32,
    F64,
    I1,
    I8,
    I16,
    I32,
    I64,
    PTR,
    VOID,
    Bool,
    Int,
    Operand,
    Type,
    Value,
    known,
    multiple_of,
)
