"""Pytree structures as plain data."""

from __future__ import annotations

import re
from typing import Any

from jtile.primitives.ops.packing import Packed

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
