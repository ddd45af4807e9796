"""The multiply-add instructions of a target, and the operands they take."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from jtile.lowering.cpu.codegen import conversions
from jtile.lowering.cpu.llvm import BF16, I16, Builder, Type, Value
from jtile.lowering.cpu.machine.target import Target


@dataclass(frozen=True)
class Unit:
    """Adds to each lane of an accumulator the dot product of two *words*, of `group` operands each.

    A `biased` unit adds a constant to its first operand, and its user takes the surplus out again.
    """

    operand: np.dtype
    accumulator: np.dtype
    multiply_add: Callable[[Builder, Value, Value, Value], Value]
    biased: bool = False

    @property
    def group(self) -> int:
        return self.accumulator.itemsize // self.operand.itemsize

    @property
    def element(self) -> Type:
        return conversions.memory_type(self.operand)

    @property
    def word(self) -> Type:
        return conversions.register_type(self.accumulator)

    def lanes(self, target: Target) -> int:
        """How many words a register holds."""
        return target.lanes * 4 // self.accumulator.itemsize

    def operands(self, x: Value, dtype: np.dtype) -> Value:
        """Registers of `dtype` as this unit's operands, in the form they have in memory."""
        exact = self.operand if self.operand.kind == "i" else self.accumulator  # nothing needs rounding
        return conversions.to_memory(conversions.convert(x, dtype, exact), self.operand)

    def words(self, stored: Value, dtype: np.dtype) -> Value:
        """Elements of `dtype`, as loaded from memory, as this unit's words."""
        if dtype != self.operand:
            stored = self.operands(conversions.from_memory(stored, dtype), dtype)
        return stored.builder.bitcast(stored, self.word)


def _floats(builder: Builder, a: Value, b: Value, total: Value) -> Value:
    return builder.intrinsic("fmuladd", a, b, total)


def _integers(builder: Builder, a: Value, b: Value, total: Value) -> Value:
    return total + a * b


def _bfloat_pairs(builder: Builder, a: Value, b: Value, total: Value) -> Value:
    pairs = builder.bitcast(b, BF16), builder.bitcast(a, BF16)
    return builder.call("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)


def _short_pairs(builder: Builder, a: Value, b: Value, total: Value) -> Value:
    name = {16: "avx512.pmaddw.d.512", 8: "avx2.pmadd.wd", 4: "sse2.pmadd.wd"}[total.lanes]
    return total + builder.call(
        f"llvm.x86.{name}", total.type, builder.bitcast(a, I16), builder.bitcast(b, I16)
    )


def _byte_quads(builder: Builder, a: Value, b: Value, total: Value) -> Value:
    unsigned, signed = builder.bitcast(a, Type("i8")) ^ -128, builder.bitcast(b, Type("i8"))
    return builder.call("llvm.x86.avx512.vpdpbusd.512", total.type, total, unsigned, signed)


def choose_unit(
    target: Target, a: np.dtype, b: np.dtype, accumulator: np.dtype, *, biased: bool = True
) -> Unit:
    """The fastest unit whose operands hold both types exactly."""
    special = [
        (target.has_bf16_dot, Unit(np.dtype(jnp.bfloat16), np.dtype(np.float32), _bfloat_pairs)),
        (
            target.has_int8_dot and biased,
            Unit(np.dtype(np.int8), np.dtype(np.int32), _byte_quads, biased=True),
        ),
        (target.is_x86, Unit(np.dtype(np.int16), np.dtype(np.int32), _short_pairs)),
    ]
    for present, unit in special:
        if present and unit.accumulator == accumulator and holds(unit.operand, a) and holds(unit.operand, b):
            return unit
    return plain_unit(accumulator)


def plain_unit(accumulator: np.dtype) -> Unit:
    """The unit that widens its operands to the accumulator's type."""
    return Unit(accumulator, accumulator, _floats if accumulator.kind == "f" else _integers)


def holds(operand: np.dtype, dtype: np.dtype) -> bool:
    """Whether every value of `dtype` is one of `operand`."""
    is_narrower = dtype.itemsize < operand.itemsize and (
        operand.kind not in "iu" or dtype.kind in operand.kind + "ub"
    )
    return dtype == operand or is_narrower
