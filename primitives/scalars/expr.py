"""The nodes of integer expressions, with interval bounds and evaluation.

An `Int` is a Python int or an `Expr`. Nodes are interned, so `==` is structural and costs nothing.
Arithmetic is exact; `Expr.peak` tells whether 64 bits are enough to carry it out.
"""

from __future__ import annotations

import functools
import math
import operator
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeAlias

Interval: TypeAlias = tuple[Any, Any]  # ints, or infinite floats
Role: TypeAlias = Literal["free", "counter", "value"]

_interned: weakref.WeakValueDictionary[tuple, Any] = weakref.WeakValueDictionary()
_interning = threading.Lock()
_BOUND_LIMIT = 2**200  # wider bounds count as infinite, which keeps repeated squaring cheap


class Expr:
    """An operator applied to `args`, exactly as given. `algebra` builds the simplified forms."""

    op: str
    args: tuple[Int, ...]
    lo: Any
    hi: Any
    peak: Any  # the greatest magnitude that any sum or product in here can reach
    symbols: frozenset[Symbol]
    order: tuple[int, str, int]  # depth, name, digest: sorts alike in every process

    def __new__(cls, op: str, *args: Int) -> Expr:
        key = (op, *args)
        if found := _interned.get(key):
            return found
        self = object.__new__(cls)
        self.op, self.args = op, args
        lo, hi = _INTERVALS.get(op, _unbounded)(*map(bounds, args))
        self.lo = min(lo, _BOUND_LIMIT) if lo >= -_BOUND_LIMIT else -math.inf
        self.hi = max(hi, -_BOUND_LIMIT) if hi <= _BOUND_LIMIT else math.inf
        nested = [arg for arg in args if isinstance(arg, Expr)]
        own = magnitude(self) if op in ("add", "mul") else 0
        # A wrap keeps only low bits, which are right even if its operand overflows 64.
        self.peak = 0 if op == "wrap" else max(own, *map(peak, args))
        self.symbols = frozenset().union(*(arg.symbols for arg in nested))
        digests = (arg.order[2] if isinstance(arg, Expr) else arg for arg in args)
        depth = 1 + max((arg.order[0] for arg in nested), default=0)
        self.order = (depth, op, hash((zlib.crc32(op.encode()), *digests)))
        return _intern(key, self)

    def __repr__(self) -> str:
        return _show(self)[0]


class Symbol(Expr):
    """A named value within `lo`..`hi`. A loop's counter is also known to stay below its `limit`."""

    name: str
    role: Role
    limit: Int | None

    def __new__(
        cls, name: str, lo: Any = -math.inf, hi: Any = math.inf, role: Role = "free", limit: Int | None = None
    ) -> Symbol:
        key = ("symbol", name, lo, hi, role, limit)
        if found := _interned.get(key):
            return found
        self = object.__new__(cls)
        self.op, self.args, self.peak = "symbol", (), 0
        self.name, self.lo, self.hi, self.role, self.limit = name, lo, hi, role, limit
        self.symbols = frozenset([self])
        self.order = (0, name, zlib.crc32(name.encode(errors="replace")))
        return _intern(key, self)


Int: TypeAlias = Expr | int


def _intern(key: tuple, node: Any) -> Any:
    with _interning:
        return _interned.setdefault(key, node)


def bounds(x: Int) -> Interval:
    return (x.lo, x.hi) if isinstance(x, Expr) else (x, x)


def magnitude(x: Int) -> Any:
    return max(map(abs, bounds(x)))


def peak(x: Int) -> Any:
    return x.peak if isinstance(x, Expr) else abs(x)


def symbols_of(x: Any) -> frozenset[Symbol]:
    """The symbols in an expression, or in nested tuples of them."""
    if isinstance(x, tuple):
        return frozenset().union(*map(symbols_of, x))
    return x.symbols if isinstance(x, Expr) else frozenset()


def _unbounded(*_: Interval) -> Interval:
    return -math.inf, math.inf


def _mul_interval(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _div_interval(a: Interval, b: Interval) -> Interval:
    if b[0] == b[1] and b[0] > 0:
        lo, hi = (x if math.isinf(x) else x // b[0] for x in a)
        return lo, hi
    if b[0] >= 0:
        return min(a[0], 0), max(a[1], 0)
    widest = max(map(abs, a))
    return -widest, widest


def _mod_interval(a: Interval, b: Interval) -> Interval:
    hi = max(b[1] - 1, 0)
    return min(b[0] + 1, 0), min(hi, a[1]) if a[0] >= 0 else hi


def _bits_interval(a: Interval, b: Interval) -> Interval:
    if math.inf in map(abs, (*a, *b)):
        return -math.inf, math.inf
    top = (1 << max(x if x >= 0 else ~x for x in (*a, *b)).bit_length()) - 1
    return 0 if min(a[0], b[0]) >= 0 else ~top, top


def _and_interval(a: Interval, b: Interval) -> Interval:
    masks = [hi for lo, hi in (a, b) if lo >= 0]
    return (0, min(masks)) if masks else _bits_interval(a, b)


def _select_interval(_: Interval, a: Interval, b: Interval) -> Interval:
    return min(a[0], b[0]), max(a[1], b[1])


_INTERVALS: dict[str, Any] = {
    "add": lambda *xs: (sum(x[0] for x in xs), sum(x[1] for x in xs)),
    "mul": _mul_interval,
    "div": _div_interval,
    "mod": _mod_interval,
    "min": lambda *xs: (min(x[0] for x in xs), min(x[1] for x in xs)),
    "max": lambda *xs: (max(x[0] for x in xs), max(x[1] for x in xs)),
    "select": _select_interval,
    "bit_and": _and_interval,
    "bit_or": _bits_interval,
    "bit_xor": _bits_interval,
    "wrap": lambda _, lo, hi: (lo[0], hi[0]),
    "eq": lambda a, b: (0, 1),
    "ge": lambda a, b: (0, 1),
}


def _truncating_div(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


PYTHON_OPS: dict[str, Callable[..., int]] = {
    "pos": operator.pos,
    "neg": operator.neg,
    "not": lambda a: int(not a),
    "add": lambda *xs: sum(xs),
    "sub": operator.sub,
    "mul": operator.mul,
    "div": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "tdiv": _truncating_div,
    "tmod": lambda a, b: a - b * _truncating_div(a, b) if b else 0,
    "eq": lambda a, b: int(a == b),
    "ne": lambda a, b: int(a != b),
    "lt": lambda a, b: int(a < b),
    "le": lambda a, b: int(a <= b),
    "gt": lambda a, b: int(a > b),
    "ge": lambda a, b: int(a >= b),
    "min": lambda *xs: min(xs),
    "max": lambda *xs: max(xs),
    "min_of": lambda *xs: min(xs),
    "max_of": lambda *xs: max(xs),
    "and": lambda a, b: int(bool(a and b)),
    "or": lambda a, b: int(bool(a or b)),
    "select": lambda pred, a, b: a if pred else b,
    "bit_and": operator.and_,
    "bit_or": operator.or_,
    "bit_xor": operator.xor,
    "wrap": lambda a, lo, hi: (a - lo) % (hi - lo + 1) + lo,
}


def postorder(x: Int, known: Mapping[Any, Any]) -> Iterator[Expr]:
    """The nodes of `x`, operands first, each of which the caller must enter in `known`."""
    stack = [x]
    while stack:
        node = stack[-1]
        if not isinstance(node, Expr) or node in known:
            stack.pop()
        elif missing := [arg for arg in node.args if isinstance(arg, Expr) and arg not in known]:
            stack.extend(reversed(missing))
        else:
            yield stack.pop()  # type: ignore[misc]


def fold(x: Int, ops: Mapping[str, Callable[..., Any]], known: dict[Any, Any]) -> Any:
    """Evaluates `x` with `ops`. `known` holds the symbols' values and gains every node's.

    A symbol that `known` lacks goes to `ops["symbol"]`.
    """
    for node in postorder(x, known):
        args = [known[arg] if isinstance(arg, Expr) else arg for arg in node.args]
        known[node] = ops[node.op](node) if isinstance(node, Symbol) else ops[node.op](*args)
    return known[x] if isinstance(x, Expr) else x


_Text: TypeAlias = tuple[str, int]  # text, and how tightly it binds
_ATOM = 9
_MAX_TEXT = 2000  # shared subexpressions can make the text exponentially long
_INFIX = {
    **{"or": (" | ", 1), "and": (" & ", 1), "sub": (" - ", 3), "mul": ("*", 4), "div": (" // ", 4)},
    **{"mod": (" % ", 4), "eq": (" == ", 2), "ne": (" != ", 2), "lt": (" < ", 2), "le": (" <= ", 2)},
    **{
        "gt": (" > ", 2),
        "ge": (" >= ", 2),
        "bit_and": (" & ", 1),
        "bit_or": (" | ", 1),
        "bit_xor": (" ^ ", 1),
    },
}
_PREFIX = {"pos": "+", "neg": "-", "not": "~"}


def _bracketed(text: _Text, tightness: int) -> str:
    return text[0] if text[1] >= tightness else f"({text[0]})"


def _show_node(op: str, *args: Any) -> _Text:
    texts = [arg if isinstance(arg, tuple) else (str(arg), _ATOM) for arg in args]
    if op == "add":
        terms = sorted((_bracketed(text, 3) for text in texts), key=lambda term: term.startswith("-"))
        text, tightness = " + ".join(terms).replace("+ -", "- "), 3
    elif op == "mul" and args[0] == -1:
        text, tightness = "-" + _bracketed(texts[1], 5), 4
    elif op in _INFIX:
        sign, tightness = _INFIX[op]
        text = _bracketed(texts[0], max(tightness, 3)) + sign + _bracketed(texts[1], max(tightness + 1, 3))
    elif op in _PREFIX:
        text, tightness = _PREFIX[op] + _bracketed(texts[0], _ATOM), 5
    elif op == "wrap":
        text, tightness = (
            f"{'int' if args[1] else 'uint'}{(args[2] - args[1]).bit_length()}({texts[0][0]})",
            _ATOM,
        )
    else:
        name = texts.pop(0)[0] if op == "call" else op.removesuffix("_of")
        text, tightness = f"{name}({', '.join(text for text, _ in texts)})", _ATOM
    return (text, tightness) if len(text) <= _MAX_TEXT else (text[:_MAX_TEXT] + "…", 0)


_TEXT_OPS: dict[str, Callable[..., _Text]] = {
    **{op: functools.partial(_show_node, op) for op in (*PYTHON_OPS, "call")},
    "symbol": lambda symbol: (symbol.name, _ATOM),
}


def _show(x: Expr) -> _Text:
    return fold(x, _TEXT_OPS, {})
