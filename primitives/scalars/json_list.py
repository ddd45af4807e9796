"""The flat prefix list in which scalars are exchanged: `0, value`, `1, name` or `2, opcode, operands…`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jtile.primitives.errors import FormatError
from jtile.primitives.scalars.expr import Expr, Int, Symbol

MAX_ITEMS = 100_000
MAX_DEPTH = 200
MAX_OPERANDS = 256

_CONSTANT, _SYMBOL, _EXPRESSION = range(3)
# The position is the opcode. `None` marks an operator whose list gives its operand count.
_OPERATORS: list[tuple[str, int | None]] = [
    *((op, 1) for op in ("pos", "neg", "not")),
    *(
        (op, 2)
        for op in ("add", "sub", "mul", "tdiv", "tmod", "eq", "ne", "lt", "le", "gt", "ge", "min", "max")
    ),
    *((op, None) for op in ("call", "min_of", "max_of")),
    *((op, 2) for op in ("and", "or", "div", "mod")),
    ("select", 3),
    *((op, 2) for op in ("bit_and", "bit_or", "bit_xor")),
]
_OPCODES = {op: code for code, (op, _) in enumerate(_OPERATORS)}


def _head(node: Expr) -> list[int]:
    count = len(node.args)
    if node.op == "add":
        return [_EXPRESSION, _OPCODES["add"]] * (count - 1)
    if node.op == "wrap":
        raise FormatError(f"a scalar's JSON has no integer types, so it cannot hold {node}")
    code = _OPCODES[f"{node.op}_of" if node.op in ("min", "max") and count != 2 else node.op]
    return [_EXPRESSION, code] if _OPERATORS[code][1] else [_EXPRESSION, code, count]


def dump(x: Int) -> list[int | str]:
    items: list[int | str] = []
    pending = [x]
    while pending:
        node = pending.pop()
        if isinstance(node, Symbol):
            items += [_SYMBOL, node.name]
        elif isinstance(node, Expr):
            items += _head(node)
            pending.extend(reversed(node.args))
        else:
            items += [_CONSTANT, node]
        if len(items) > MAX_ITEMS:
            raise FormatError(f"this scalar's JSON list would exceed the limit of {MAX_ITEMS} items")
    return items


def load(items: Any, symbol: Callable[[str], Int] = Symbol) -> Int:
    """The expression as written, unsimplified. `symbol` resolves names."""
    if not isinstance(items, list | tuple):
        raise FormatError(f"a scalar's JSON is a list, but got {type(items).__name__}")
    if len(items) > MAX_ITEMS:
        raise FormatError(f"a scalar's JSON list has {len(items)} items; the limit is {MAX_ITEMS}")
    position = 0

    def take(kind: type, what: str, allowed: range | None = None) -> Any:
        nonlocal position
        if position == len(items):
            raise FormatError(f"a scalar's JSON list ends after {position} items, where {what} should follow")
        item = items[position]
        if type(item) is not kind or (allowed is not None and item not in allowed):
            raise FormatError(
                f"item {position} of a scalar's JSON list should be {what}, but is {item!r:.40}"
            )
        position += 1
        return item

    def node(depth: int) -> Int:
        if depth > MAX_DEPTH:
            raise FormatError(f"a scalar's JSON list nests deeper than the limit of {MAX_DEPTH}")
        tag = take(int, "a tag (0, 1 or 2)", range(3))
        if tag == _CONSTANT:
            return take(int, "a 64-bit integer", range(-(2**63), 2**64))
        if tag == _SYMBOL:
            return symbol(take(str, "a name"))
        op, count = _OPERATORS[take(int, f"an opcode below {len(_OPERATORS)}", range(len(_OPERATORS)))]
        count = count or take(int, f"an operand count from 1 to {MAX_OPERANDS}", range(1, MAX_OPERANDS + 1))
        args = [node(depth + 1) for _ in range(count)]
        if op == "call" and not isinstance(args[0], Symbol):
            raise FormatError(f"the callee in a scalar's JSON list must be a name, but is {args[0]}")
        return Expr(op, *args)

    result = node(1)
    if position != len(items):
        raise FormatError(f"a scalar's JSON list goes on after its end, at item {position}")
    return result
