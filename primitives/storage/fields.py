"""Readers of parsed JSON. Each gives a value of the kind it names, or raises a `FormatError`."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from jtile.primitives.errors import FormatError
from jtile.primitives.tensor import as_dtype
from jtile.primitives.types import Shape

MAX_CHARACTERS = 1 << 28
MAX_VALUES = 2_000_000
MAX_DEPTH = 300
MAX_RANK = 32
MAX_ELEMENTS = 1 << 40

Reader = Callable[[Any], Any]

_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false", int: "an integer"}


def parse(text: Any) -> Any:
    if isinstance(text, bytes | bytearray):  # as `json.loads` decodes them
        try:
            text = text.decode(json.detect_encoding(text))
        except UnicodeDecodeError as error:
            raise FormatError(f"a program's JSON is not text: {error}") from None
    if not isinstance(text, str):
        raise FormatError(f"a program's JSON is a str or bytes, but got {type(text).__name__}")
    if len(text) > MAX_CHARACTERS or sum(map(text.count, ",[{")) > MAX_VALUES:
        raise FormatError(
            f"a program's JSON may hold {MAX_CHARACTERS} characters and {MAX_VALUES} values, but this has "
            "more; pass large arrays as arguments, and write long unrolled code as a `jt.loop`"
        )
    too_deep = FormatError(f"a program's JSON nests deeper than the limit of {MAX_DEPTH}")
    try:
        level = [document := json.loads(text.removeprefix("\ufeff"))]
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise FormatError(f"a program's JSON is truncated or malformed: {error}") from None
    for _ in range(MAX_DEPTH + 1):
        containers = (x.values() if type(x) is dict else x for x in level if type(x) in (dict, list))
        if not (level := [item for items in containers for item in items]):
            return document
    raise too_deep


def expect(holds: Any, wanted: str, found: Any) -> None:
    if not holds:
        raise FormatError(f"expected {wanted}, but found {found!r:.60}")


def typed(kind: type) -> Reader:
    def read(value: Any) -> Any:
        expect(type(value) is kind, _KINDS[kind], value)
        return value

    return read


record, flag = typed(dict), typed(bool)


def text(value: Any) -> str:
    expect(type(value) is str and value.isprintable(), "printable text", value)
    return value


def integer(lo: int, hi: int) -> Reader:
    def read(value: Any) -> int:
        expect(type(value) is int and lo <= value <= hi, f"an integer from {lo} to {hi}", value)
        return value

    return read


def one_of(*choices: Any) -> Reader:
    def read(value: Any) -> Any:
        expect(any(type(value) is type(x) and value == x for x in choices), f"one of {choices}", value)
        return value

    return read


def optional(reader: Reader) -> Reader:
    return lambda value: None if value is None else reader(value)


def sequence(reader: Reader, lengths: Collection[int] | None = None) -> Reader:
    def read(value: Any) -> tuple:
        expect(type(value) is list, "a list", value)
        expect(lengths is None or len(value) in lengths, f"a list whose length is in {lengths}", value)
        return tuple(map(reader, value))

    return read


def per_axis(reader: Reader) -> Reader:
    return sequence(reader, range(MAX_RANK + 1))


size, axis = integer(0, MAX_ELEMENTS), integer(0, MAX_RANK - 1)


def shape(value: Any) -> Shape:
    sizes = per_axis(size)(value)
    expect(math.prod(filter(None, sizes)) <= MAX_ELEMENTS, f"at most {MAX_ELEMENTS} elements", value)
    return sizes


def dtype(value: Any) -> np.dtype:
    expect(text(value).isidentifier() and (known := as_dtype(value)).name == value, "a dtype's name", value)
    return known


def dump_number(value: Any) -> Any:
    """JSON has no NaN or infinity, and may not tell 1.0 from 1, so floats are text."""
    return {"float": repr(value)} if isinstance(value, float) else value


def number(value: Any) -> bool | int | float:
    if type(value) is dict:
        return float(text(value["float"]))
    return value if type(value) is bool else integer(-(2**63), 2**64 - 1)(value)
