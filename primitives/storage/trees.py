"""Pytree structures as plain data."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable
from typing import Any

from jtile.primitives.errors import FormatError
from jtile.primitives.ops.packing import Packed
from jtile.primitives.storage.fields import expect, one_of, sequence, size, text

LEAF = "array"


def describe(value: Any) -> str:
    """Text that stands for a static value, and is the same in every process."""
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def outline(tree: Any) -> Any:
    """A `PyTreeDef` as nested lists: `[kind, details, *children]`."""
    if (node := tree.node_data()) is None:
        return LEAF
    kind, details = node
    children = [outline(child) for child in tree.children()]
    if kind in (tuple, list, type(None)):
        return [kind.__name__, None, *children]
    if kind is dict and all(type(key) in (str, int) for key in details):
        return ["dict", list(details), *children]
    if kind is Packed:
        return ["packed", [details[0], *details[1]], *children]
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return ["namedtuple", [kind.__name__, *kind._fields], *children]
    return ["object", [kind.__name__, describe(details)], *children]


def count_leaves(data: Any) -> int:
    if data == LEAF:
        return 1
    expect(type(data) is list and len(data) >= 2, "the outline of a pytree", data)
    return sum(map(count_leaves, data[2:]))


def skeleton(data: Any) -> Any:
    """A pytree with the outline `data`, whose leaves mean nothing."""
    if data == LEAF:
        return 0
    kind, details, *children = data
    if kind == "object":
        raise FormatError(f"JSON cannot rebuild a {details[0]}; return tuples, lists, dicts or named tuples")
    return _BUILDERS[one_of(*_BUILDERS)(kind)](details, [skeleton(child) for child in children])


_BUILDERS: dict[str, Callable[[Any, list[Any]], Any]] = {
    "NoneType": lambda _, children: None,
    "tuple": lambda _, children: tuple(children),
    "list": lambda _, children: children,
    "dict": lambda keys, children: dict(zip(keys, children, strict=True)),
    "packed": lambda form, children: Packed(children[0], text(form[0]), sequence(size, [2])(form[1:])),
    # `namedtuple` takes nothing but identifiers.
    "namedtuple": lambda names, children: collections.namedtuple(names[0], names[1:], rename=True)(*children),
}
