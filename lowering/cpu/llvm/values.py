"""LLVM's types, values and literals."""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from jtile.lowering.cpu.llvm.builder import Builder

_FLOAT_SUFFIXES = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64"}
_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64, "ptr": 64}


class Type(NamedTuple):
    """A scalar (one lane) or a vector."""

    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    def of(self, lanes: int) -> Type:
        return Type(self.element, lanes)

    @property
    def is_float(self) -> bool:
        return self.element in _FLOAT_SUFFIXES

    @property
    def bits(self) -> int:
        """The width of one element."""
        return _BITS.get(self.element) or int(self.element[1:])

    @property
    def suffix(self) -> str:
        """This type as the names of intrinsics spell it."""
        element = "p0" if self.element == "ptr" else _FLOAT_SUFFIXES.get(self.element, self.element)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"


I1, I8, I16, I32, I64 = (Type(f"i{bits}") for bits in (1, 8, 16, 32, 64))
F16, BF16, F32, F64 = (Type(name) for name in _FLOAT_SUFFIXES)
PTR, VOID = Type("ptr"), Type("void")


def _operator(int_op: str, float_op: str = "", *, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        operands = (other, self) if reflected else (self, other)
        return self.builder.binary(float_op if self.type.is_float else int_op, *operands)

    return method


@dataclass(frozen=True)
class Value:
    """An SSA value. On integers `>>` is arithmetic, and `//` and `%` are signed and truncate."""

    type: Type
    name: str
    builder: Builder = field(compare=False, repr=False)
    constant: Any = field(default=None, compare=False)  # what every lane is known to hold
    multiple: int = field(default=1, compare=False)  # a known divisor of every lane; 0 for zero

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def lanes(self) -> int:
        return self.type.lanes

    __add__, __radd__ = _operator("add", "fadd"), _operator("add", "fadd", reflected=True)
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __mul__, __rmul__ = _operator("mul", "fmul"), _operator("mul", "fmul", reflected=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _operator("sdiv"), _operator("srem")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")

    def __neg__(self) -> Value:
        return self.builder.pure(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1


Int = int | Value  # an i64, known at compile time or not
Operand = int | float | Value
Bool = bool | Value


def known(x: Any) -> Any:
    """`x` as a Python number if it is a constant, and otherwise `x` itself."""
    return x.constant if isinstance(x, Value) and x.constant is not None else x


def multiple_of(x: Int) -> int:
    """A number known to divide `x`; 0 if `x` is zero."""
    return x.multiple if isinstance(x, Value) else abs(x)


def literal(type: Type, number: Any) -> str:
    if type.element in ("half", "bfloat"):
        if type.element == "half":
            return f"0xH{int(np.float16(number).view(np.uint16)):04X}"
        return f"0xR{int(np.float32(number).view(np.uint32)) >> 16:04X}"
    if type.is_float:
        with np.errstate(over="ignore"):
            exact = float(np.float32(number)) if type.bits == 32 else float(number)
        return "0x" + struct.pack(">d", exact).hex().upper()
    return str(_wrap(int(number), type.bits))


def _wrap(number: int, bits: int) -> int:
    half = 1 << (bits - 1)
    return (number + half) % (2 * half) - half
