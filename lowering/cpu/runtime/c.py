"""C's structs, pointers and functions, as the run time's LLVM code uses them."""

from __future__ import annotations

import ctypes
from ctypes import Structure
from typing import Any

from jtile.lowering.cpu.llvm import I8, I64, PTR, VOID, Builder, Operand, Type, Value
from jtile.lowering.cpu.runtime import xla_ffi as ffi


def address(b: Builder, name: str) -> Value:
    """`null`, or a global such as `@help`."""
    return Value(PTR, name, b)


def is_set(b: Builder, pointer: Value) -> Value:
    return b.compare("ne", pointer, address(b, "null"))


def field(b: Builder, struct: Value, member: Any) -> Value:
    return b.offset(struct, I8, member.offset)


def get(b: Builder, struct: Value, member: Any, type: Type = PTR) -> Value:
    return b.load(type, field(b, struct, member))


def fill(b: Builder, pointer: Value, struct: type[Structure], **fields: Operand) -> None:
    for name, value in fields.items():
        b.store(b.value(value), field(b, pointer, getattr(struct, name)))


def atomic_add(b: Builder, pointer: Value, amount: Operand, ordering: str) -> Value:
    return b.emit(I64, f"atomicrmw add {pointer}, {b.value(amount)} {ordering}")


def call(b: Builder, function: Value, result: Type, *args: Value) -> Value:
    return b.emit(result, f"call {result} {function.name}({', '.join(map(str, args))})")


def call_xla(
    b: Builder, frame: Value, name: str, result: Type, arguments: Value | None = None, **fields: Value
) -> Value:
    """Calls a function of XLA's API. Pass the memory for its `arguments` to read what it leaves there."""
    struct = getattr(ffi, f"{name}_Args")
    arguments = arguments or b.local(ctypes.sizeof(struct))
    fill(b, arguments, struct, struct_size=ctypes.sizeof(struct), extension_start=0, **fields)
    return call(b, get(b, get(b, frame, ffi.CallFrame.api), getattr(ffi.Api, name)), result, arguments)


def ignore(b: Builder, frame: Value, error: Value) -> None:
    """Frees an error of XLA's, if there is one."""
    with b.when(is_set(b, error)):
        call_xla(b, frame, "Error_Destroy", VOID, error=error)
