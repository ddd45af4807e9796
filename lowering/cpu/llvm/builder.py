"""Modules and functions of LLVM IR, written an instruction at a time."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from jtile.lowering.cpu.llvm import emulation
from jtile.lowering.cpu.llvm.values import (
    I1,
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
    literal,
    multiple_of,
)
from jtile.lowering.cpu.machine.target import Target

_FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    "add": int.__add__, "sub": int.__sub__, "mul": int.__mul__,
    "and": int.__and__, "or": int.__or__, "xor": int.__xor__,
}  # fmt: skip
_RIGHT_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "sdiv": 1, "or": 0, "xor": 0, "and": -1, "shl": 0}
_MULTIPLES: dict[str, Callable[[int, int], int]] = {"add": math.gcd, "sub": math.gcd, "mul": int.__mul__}
_COMPARISONS = {
    "==": ("eq", "oeq", int.__eq__), "!=": ("ne", "une", int.__ne__),
    "<": ("slt", "olt", int.__lt__), "<=": ("sle", "ole", int.__le__),
    ">": ("sgt", "ogt", int.__gt__), ">=": ("sge", "oge", int.__ge__),
}  # fmt: skip


class Module:
    """Functions, the declarations they need and constant data."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, str] = {}
        self._functions: list[Builder] = []
        self._cache: dict[Hashable, Any] = {}

    def function(self, name: str, result: Type, parameters: Sequence[Type], linkage: str = "") -> Builder:
        """Starts a function. Fill it through the returned builder, and end with `ret`."""
        self._functions.append(Builder(self, name, result, parameters, linkage))
        return self._functions[-1]

    def internal(
        self, key: Hashable, result: Type, parameters: Sequence[Type], body: Callable[..., Value | None]
    ) -> str:
        """The name of a function that is never inlined, which `body(builder, *args)` writes once per key."""
        if key not in self._cache:
            self._cache[key] = name = f"internal{len(self._functions)}"
            builder = self.function(name, result, parameters, "internal")
            builder.ret(body(builder, *builder.args))
        return self._cache[key]

    def data(self, content: bytes) -> str:
        """The name of a read-only global that holds `content`."""
        if content not in self._cache:
            self._cache[content] = name = f"@data{len(self._cache)}"
            text = "".join(f"\\{byte:02X}" for byte in content)
            self.declarations[name] = f'{name} = private constant [{len(content)} x i8] c"{text}", align 64'
        return self._cache[content]

    def __str__(self) -> str:
        width = self.target.lanes * 32
        attributes = f'nounwind "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"'
        parts = [*self.declarations.values(), *self._functions]
        tuning = f'"tune-cpu"="{self.target.cpu}"'
        return "\n".join(map(str, [*parts, f"attributes #0 = {{ {attributes} {tuning} }}\n"]))


class Builder:
    """Appends instructions to one function. A pure instruction that is already in scope is reused."""

    def __init__(
        self, module: Module, name: str, result: Type, parameters: Sequence[Type], linkage: str
    ) -> None:
        self.module, self.target = module, module.target
        self.args = [Value(type, f"%arg{i}", self) for i, type in enumerate(parameters)]
        self.in_scope: ChainMap[Hashable, Any] = ChainMap()  # what dominates the insertion point
        attributes = "noinline #0" if linkage else "#0"
        self._header = f"define {linkage} {result} @{name}({', '.join(map(str, self.args))}) {attributes} {{"
        self._locals: list[str] = []
        self._lines: list[str] = []
        self._block = "entry"
        self._ids = itertools.count()

    def __str__(self) -> str:
        return "\n".join([self._header, "entry:", *self._locals, *self._lines, "}"])

    # Instructions and constants

    def emit(self, type: Type, text: str) -> Value:
        """Appends an instruction that reads or writes memory."""
        name = f"%v{next(self._ids)}"
        self._lines.append(f"  {text}" if type == VOID else f"  {name} = {text}")
        return Value(type, name, self)

    def pure(self, type: Type, text: str, multiple: int = 1) -> Value:
        if (value := self.in_scope.get(text)) is None:
            value = self.emit(type, text)
            self.in_scope[text] = value = value if multiple == 1 else replace(value, multiple=multiple)
        return value

    def constant(self, type: Type, number: Any) -> Value:
        """`number` in every lane or, if it is a list, tuple or range, one number per lane."""
        if isinstance(number, list | tuple | range):
            if type.lanes == 1:
                return self.constant(type, number[0])
            items = ", ".join(f"{type.element} {literal(type, item)}" for item in number)
            return Value(type, f"<{items}>", self)
        text = literal(type, number)
        name = text if type.lanes == 1 else f"splat ({type.element} {text})"
        if type.is_float:
            return Value(type, name, self, float(number))
        return Value(type, name, self, int(text), abs(int(text)))

    def poison(self, type: Type) -> Value:
        return Value(type, "poison", self)

    def value(self, x: Operand, type: Type = I64) -> Value:
        """`x` itself, or a constant of `type` if it is a Python number."""
        if isinstance(x, Value):
            return x
        return self.constant(I1 if isinstance(x, bool) and type == I64 else type, x)

    def unify(self, *operands: Operand) -> list[Value]:
        """Gives Python numbers the type of the values beside them, and splats scalars beside vectors."""
        type = max((x.type for x in operands if isinstance(x, Value)), key=lambda t: t.lanes, default=I64)
        return [self.splat(self.value(x, type), type.lanes) for x in operands]

    def binary(self, op: str, left: Operand, right: Operand) -> Value:
        """Any LLVM binary instruction; `op` may carry flags, as in `"add nsw"`."""
        x, y = self.unify(left, right)
        if op in _FOLDS and x.constant is not None:
            if y.constant is not None:
                return self.constant(x.type, _FOLDS[op](x.constant, y.constant))
            if op != "sub":
                x, y = y, x
        if y.constant is not None and y.constant == _RIGHT_IDENTITIES.get(op):
            return x
        if y.constant == 0 and op in ("mul", "and"):
            return y
        multiple = _MULTIPLES[op](x.multiple, y.multiple) if op in _MULTIPLES else 1
        # Only powers of two still divide a result that has wrapped around.
        return self.pure(x.type, f"{op} {x}, {y.name}", min(multiple & -multiple, 1 << 30))

    def compare(self, op: str, left: Operand, right: Operand) -> Value:
        """`op` is Python's (signed, or as in IEEE 754), or an LLVM predicate such as `ult` or `uno`."""
        x, y = self.unify(left, right)
        result = I1.of(x.lanes)
        if op in _COMPARISONS:
            int_op, float_op, fold = _COMPARISONS[op]
            if isinstance(x.constant, int) and isinstance(y.constant, int):
                return self.constant(result, fold(x.constant, y.constant))
            op = float_op if x.type.is_float else int_op
        return self.pure(result, f"{'fcmp' if x.type.is_float else 'icmp'} {op} {x}, {y.name}")

    def select(self, condition: Bool, if_true: Operand, if_false: Operand) -> Value:
        condition = self.value(condition)
        x, y = (self.splat(v, max(v.lanes, condition.lanes)) for v in self.unify(if_true, if_false))
        if condition.constant is not None or x == y:
            return x if condition.constant else y
        return self.pure(x.type, f"select {condition}, {x}, {y}", math.gcd(x.multiple, y.multiple))

    def minimum(self, x: Int, y: Int) -> Int:
        """The signed minimum; a Python int where it is known."""
        return known(self.select(self.compare("<", x, y), x, y))

    def maximum(self, x: Int, y: Int) -> Int:
        return known(self.select(self.compare(">", x, y), x, y))

    def cast(self, op: str, x: Value, element: Type) -> Value:
        """A lane-wise conversion such as `sext` or `fptrunc`. Only `element`'s element type counts."""
        type = element.of(x.lanes)
        if type == x.type:
            return x
        if op in ("sext", "trunc") and x.constant is not None:
            return self.constant(type, x.constant)
        if "half" in (type.element, x.type.element) and self.target.lacks("f16c"):
            return emulation.widen_half(x) if op == "fpext" else emulation.narrow_to_half(x)
        return self.pure(type, f"{op} {x} to {type}", x.multiple if op in ("sext", "zext") else 1)

    def resize(self, x: Value, element: Type, signed: bool = True) -> Value:
        """Extends or truncates integers."""
        extend = "sext" if signed else "zext"
        return self.cast("trunc" if element.bits < x.type.bits else extend, x, element)

    def bitcast(self, x: Value, type: Type) -> Value:
        """The same bits as elements of `type`; the number of lanes follows from the sizes."""
        type = type.of(x.lanes * x.type.bits // type.bits)
        return x if type == x.type else self.pure(type, f"bitcast {x} to {type}")

    def call(self, name: str, result: Type, *args: Value, pure: bool = False) -> Value:
        """Calls a function of this module or, declaring it first, an intrinsic (`llvm.…`, in full)."""
        if name.startswith("llvm."):
            types = ", ".join(str(arg.type) for arg in args)
            self.module.declarations[name] = f"declare {result} @{name}({types})"
        text = f"call {result} @{name}({', '.join(map(str, args))})"
        return self.pure(result, text) if pure else self.emit(result, text)

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        """A pure intrinsic whose operands and result share a type, such as `fma`, `smax` or `floor`."""
        args = self.unify(*operands)
        if name == "fma" and self.target.lacks("fma"):
            return emulation.fma(*args)
        return self.call(f"llvm.{name}.{args[0].type.suffix}", args[0].type, *args, pure=True)

    # Lanes

    def splat(self, x: Value, lanes: int) -> Value:
        """A scalar in every lane. A value that has `lanes` lanes is returned as it is."""
        if x.lanes == lanes:
            return x
        assert x.lanes == 1, (x, lanes)
        if x.constant is not None:
            return self.constant(x.type.of(lanes), x.constant)
        return self.shuffle(self.insert(self.poison(x.type.of(lanes)), x, 0), None, [0] * lanes)

    def extract(self, x: Value, lane: Int) -> Value:
        return x if x.lanes == 1 else self.pure(x.type.of(1), f"extractelement {x}, {self.value(lane)}")

    def insert(self, x: Value, item: Value, lane: Int) -> Value:
        return item if x.lanes == 1 else self.pure(x.type, f"insertelement {x}, {item}, {self.value(lane)}")

    def shuffle(self, x: Value, y: Value | None, lanes: Sequence[int]) -> Value:
        """The chosen lanes of `x` followed by `y`."""
        if len(lanes) == 1:
            return self.extract(x if lanes[0] < x.lanes or y is None else y, lanes[0] % x.lanes)
        if list(lanes) == list(range(x.lanes)):
            return x
        if x.lanes == 1:
            x, y = self.insert(self.splat(x, 2), y or x, 1), None
        order = self.constant(I32.of(len(lanes)), list(lanes))
        return self.pure(x.type.of(len(lanes)), f"shufflevector {x}, {y or self.poison(x.type)}, {order}")

    def first_lanes(self, count: Int, lanes: int) -> Value:
        """The mask of the lanes below `count`, which must fit in 32 bits and may be negative."""
        if isinstance(count := known(count), int):
            return self.constant(I1.of(lanes), [lane < count for lane in range(lanes)])
        return self.compare("<", self.constant(I32.of(lanes), range(lanes)), self.resize(count, I32))

    def any(self, mask: Value) -> Value:
        return self.compare("!=", self.bitcast(mask, Type(f"i{mask.lanes}")), 0)

    # Memory. Offsets count elements, and nothing is assumed of alignment.

    def local(self, size: int) -> Value:
        """`size` bytes of the stack, which LLVM keeps in registers if every access to them is constant."""
        self._locals.append(f"  %local{len(self._locals)} = alloca [{size} x i8], align 64")
        return Value(PTR, f"%local{len(self._locals) - 1}", self)

    def offset(self, pointer: Value, element: Type, count: Int) -> Value:
        """`pointer` advanced by `count` scalars; a vector of counts gives a vector of pointers."""
        count = self.value(count)
        if count.constant == 0 and count.lanes == 1:
            return pointer
        type = PTR.of(max(pointer.lanes, count.lanes))
        return self.pure(type, f"getelementptr {element.element}, {pointer}, {count}")

    def load(self, type: Type, pointer: Value, mask: Value | None = None) -> Value:
        """A load, or a gather if `pointer` is a vector. Masked-off lanes are not touched and give zero."""
        if mask is None and pointer.lanes == 1:
            return self.emit(type, f"load {type}, {pointer}, align 1")
        zero, mask = self.constant(type, 0), mask or self.constant(I1.of(type.lanes), 1)
        if type.lanes == 1:
            return self.branch(mask, lambda: [self.load(type, pointer)], lambda: [zero])[0]
        name = f"llvm.masked.{'load' if pointer.lanes == 1 else 'gather'}.{type.suffix}.{pointer.type.suffix}"
        return self.call(name, type, pointer, mask, zero)

    def store(self, x: Value, pointer: Value, mask: Value | None = None) -> None:
        """A store, or a scatter in lane order if `pointer` is a vector."""
        if mask is None and pointer.lanes == 1:
            self.emit(VOID, f"store {x}, {pointer}, align 1")
        elif mask is not None and x.lanes == 1:
            with self.when(mask):
                self.store(x, pointer)
        else:
            kind = "store" if pointer.lanes == 1 else "scatter"
            name = f"llvm.masked.{kind}.{x.type.suffix}.{pointer.type.suffix}"
            self.call(name, VOID, x, pointer, mask or self.constant(I1.of(x.lanes), 1))

    def prefetch(self, pointer: Value, locality: int = 3) -> None:
        """A hint that never faults. Locality 3 aims at L1, and 2 at L2."""
        self.call("llvm.prefetch.p0", VOID, pointer, *(self.constant(I32, n) for n in (0, locality, 1)))

    # Control flow

    def ret(self, x: Value | None = None) -> None:
        self.emit(VOID, f"ret {x or VOID}")

    def _start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label

    def _labels(self, *names: str) -> list[str]:
        number = next(self._ids)
        return [f"{name}{number}" for name in names]

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        self.in_scope = self.in_scope.new_child()
        yield
        self.in_scope = self.in_scope.parents

    @contextlib.contextmanager
    def when(self, condition: Bool) -> Iterator[None]:
        """Runs the instructions emitted inside only if `condition` holds."""
        if (condition := self.value(condition)).constant:
            yield
            return
        then, end = self._labels("then", "end")
        self.emit(VOID, f"br {condition}, label %{then}, label %{end}")
        self._start(then)
        with self._scope():
            yield
        self.emit(VOID, f"br label %{end}")
        self._start(end)

    def branch(
        self,
        condition: Bool,
        if_true: Callable[[], Sequence[Operand] | None],
        if_false: Callable[[], Sequence[Operand] | None],
    ) -> list[Value]:
        """Runs one of two bodies, and gives the values it returns."""
        if (condition := self.value(condition)).constant is not None:
            return [self.value(x) for x in (if_true if condition.constant else if_false)() or ()]
        then, otherwise, end = self._labels("then", "else", "end")
        self.emit(VOID, f"br {condition}, label %{then}, label %{otherwise}")
        results, blocks = [], []
        for label, body in ((then, if_true), (otherwise, if_false)):
            self._start(label)
            with self._scope():
                results.append([self.value(x) for x in body() or ()])
            blocks.append(self._block)
            self.emit(VOID, f"br label %{end}")
        self._start(end)
        return [
            self.emit(x.type, f"phi {x.type} [{x.name}, %{blocks[0]}], [{y.name}, %{blocks[1]}]")
            for x, y in zip(*results, strict=True)
        ]

    def while_loop(
        self,
        condition: Callable[..., Bool],
        body: Callable[..., Sequence[Operand]],
        carries: Sequence[Operand],
    ) -> list[Value]:
        """`while condition(*carries): carries = body(*carries)`."""
        head, inside, end = self._labels("head", "body", "end")
        first, before = [self.value(x) for x in carries], self._block
        self.emit(VOID, f"br label %{head}")
        self._start(head)
        place = len(self._lines)
        current = [self.emit(x.type, f"phi {x.type} [{x.name}, %{before}]") for x in first]
        with self._scope():
            self.emit(VOID, f"br {self.value(condition(*current))}, label %{inside}, label %{end}")
            self._start(inside)
            for i, (x, following) in enumerate(zip(current, body(*current), strict=True)):
                self._lines[place + i] += f", [{self.value(following, x.type).name}, %{self._block}]"
        self.emit(VOID, f"br label %{head}")
        self._start(end)
        return current

    def loop(
        self,
        start: Int,
        stop: Int,
        body: Callable[..., Sequence[Operand] | None],
        carries: Sequence[Operand] = (),
        step: int = 1,
    ) -> list[Value]:
        """`for i in range(start, stop, step): carries = body(i, *carries)`, for a positive step.

        A loop known to make one trip or none is not emitted; `i` is then a Python int.
        """
        start, stop, values = known(start), known(stop), [self.value(x) for x in carries]
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            return [self.value(x) for x in body(start, *values) or ()] if start < stop else values
        multiple = math.gcd(multiple_of(start), step)

        def trip(i: Value, *current: Value) -> list[Operand]:
            results = body(replace(i, multiple=multiple), *current) or ()
            return [self.binary("add nsw", i, step), *results]

        return self.while_loop(lambda i, *_: self.compare("<", i, stop), trip, [start, *values])[1:]
