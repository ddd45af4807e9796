"""`t[...]` and `t.at[...]`: JAX's spellings of `view` and `assemble`."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jtile.primitives import compat
from jtile.primitives.checks import checking, is_checking
from jtile.primitives.errors import DTypeError, ShapeError
from jtile.primitives.ops import elementwise as ew
from jtile.primitives.ops.creation import iota
from jtile.primitives.ops.gather import NEGATIVE_INDICES, scatter, scatter_add, take, take_along_axis
from jtile.primitives.ops.shapes import broadcast_to, flip, rearrange, stride_p
from jtile.primitives.ops.windows import as_scalar, assemble, view
from jtile.primitives.scalars.scalar import Scalar, exact, in_scope
from jtile.primitives.signatures import naming_arguments
from jtile.primitives.signs.records import record_index
from jtile.primitives.tensor import Tensor, as_shape, as_tensor, static_int


@dataclasses.dataclass(frozen=True, eq=False)
class DynamicSlice:
    start: Any
    size: int


@naming_arguments
def ds(start: Any, size: int) -> DynamicSlice:
    """The slice of static `size` at a run-time `start`, for use in an index."""
    return DynamicSlice(start, as_shape(size)[0])


class _Span(NamedTuple):
    """What an index takes of one axis: a window, and then every `step`-th element of that."""

    offset: Any
    size: int
    limit: Any = None
    step: int = 1


def _is_negative(x: Any) -> bool:
    return isinstance(x, int | np.integer) and bool(x < 0)


def _position(x: Any, what: str, found: list[tuple[Scalar, str]]) -> Scalar | int:
    """A constant as an int. A scalar joins `found`, to be refused if arithmetic can make it negative."""
    if getattr(x, "dtype", None) == np.bool_ or isinstance(x, bool):
        raise DTypeError("a bool is not an index; use `jt.where` to mask, or to choose between two ints")
    if isinstance(x, np.ndarray | jax.Array) and not x.shape and x.dtype.kind in "iu":
        x = x if (value := compat.constant_value(x)) is None else int(value)
    position = as_scalar(x, what)
    if isinstance(position, Scalar) and not position.is_literal:
        found.append((position, what))
    return position


def _record(chosen: _Selection, result: Tensor) -> Tensor:
    for position, what in chosen.scalars:
        message = (
            f"{what} is {position}, which may be negative, but only a negative constant counts from the end. "
            "Guard it with a loop's bounds, `jt.cond` or `jt.where`; or write `jt.maximum(i, 0)` to clamp "
            "it, `i % n` to wrap it round, or `jt.view` to take nothing"
        )
        record_index(exact(position), result.ir, message)
    return result


def _slice_span(index: slice, x: Tensor, axis: int, found: list[tuple[Scalar, str]]) -> _Span:
    start: Any
    stop: Any
    size = x.shape[axis]
    step = 1 if index.step is None else static_int(index.step, "a slice's step")
    start, stop = (
        end if end is None else _position(end, "a slice's bound", found) for end in (index.start, index.stop)
    )
    # From here on the arithmetic is exact, whatever the types of the bounds.
    start, stop = (in_scope(exact(end)) if isinstance(end, Scalar) else end for end in (start, stop))
    if step == 0:
        raise ShapeError("a slice's step must not be 0")
    if step < 0:  # the same elements, as an ascending window
        start, stop = (None if end is None else end + 1 for end in (stop, start))
        start = size if _is_negative(index.stop) and index.stop == -1 else start
        stop = None if _is_negative(index.start) and index.start == -1 else stop
    first = 0 if start is None else start
    if _is_negative(start):
        first = ew.maximum(x.valid_shape[axis] + start, 0)
    end = x.valid_shape[axis] + stop if _is_negative(stop) else stop
    length = in_scope(size if end is None else 0) + (0 if end is None else end) - first
    if isinstance(start, Scalar) or isinstance(stop, Scalar):
        most = length.value if length.value is not None else min(length.bounds[1], size)
    elif _is_negative(start) and x.type.valid[axis] != size:
        most = min(-start + (stop if _is_negative(stop) else 0), length.bounds[1], size)
    else:
        most = len(range(size)[start:stop])
    return _Span(first, max(most, 0), None if end is None or length.bounds[0] >= most else length, step)


def _is_array_index(index: Any) -> bool:
    return isinstance(index, Tensor | jax.Array | np.ndarray) and index.ndim > 0


@dataclasses.dataclass
class _Selection:
    spans: list[_Span]
    axes: list[int | None]  # of the result, as for `rearrange`
    picks: list[tuple[int, Any]]  # the result axis and indices of an array index
    scalars: list[tuple[Scalar, str]]  # the run-time positions, and what each is


def _start(index: Any, x: Tensor, axis: int, chosen: _Selection) -> Scalar | int:
    at = _position(index, "an index", chosen.scalars)
    return x.valid_shape[axis] + at if _is_negative(at) else at


def _select(x: Tensor, index: Any) -> _Selection:
    items = list(index) if isinstance(index, tuple) else [index]
    dots = [place for place, item in enumerate(items) if item is Ellipsis]
    used = sum(item is not None and item is not Ellipsis for item in items)
    if len(dots) > 1 or used > x.ndim:
        raise ShapeError(f"{used} indices and {len(dots)} `...` are too many for the shape {x.shape}")
    place = dots[0] if dots else len(items)
    items[place : place + 1] = [slice(None)] * (x.ndim - used)
    chosen = _Selection([], [], [], [])
    for item in items:
        axis = len(chosen.spans)
        if item is None:
            chosen.axes.append(None)
        elif isinstance(item, slice | DynamicSlice) or _is_array_index(item):
            if _is_array_index(item):
                chosen.picks.append((len(chosen.axes), item))
                item = slice(None)
            if isinstance(item, slice):
                chosen.spans.append(_slice_span(item, x, axis, chosen.scalars))
            else:
                chosen.spans.append(_Span(_start(item.start, x, axis, chosen), item.size))
            chosen.axes.append(axis)
        else:
            chosen.spans.append(_Span(_start(item, x, axis, chosen), 1))
    _require_simple_pick(chosen, items)
    return chosen


def _require_simple_pick(chosen: _Selection, items: list[Any]) -> None:
    # NumPy moves the picked axes to the front when a slice lies between an array and an int.
    advanced = [
        n for n, item in enumerate(items) if not (item is None or isinstance(item, slice | DynamicSlice))
    ]
    if len(chosen.picks) > 1 or (chosen.picks and advanced[-1] - advanced[0] >= len(advanced)):
        raise ShapeError(
            "an index may hold one array, with any ints beside it; use `jt.take` or index in two steps"
        )


def _window(x: Tensor, spans: list[_Span]) -> Tensor:
    offsets, shape, limits = ([span[field] for span in spans] for field in range(3))
    untouched = all(isinstance(at, int) and at == 0 for at in offsets) and all(
        limit is None for limit in limits
    )
    return x if untouched and tuple(shape) == x.shape else view(x, shape, offsets, limits)


def get_item(x: Tensor, index: Any) -> Tensor:
    chosen = _select(x, index)
    part = _record(chosen, _window(x, chosen.spans))
    if any(span.step != 1 for span in chosen.spans):
        part = Tensor(stride_p(part.ir, steps=tuple(span.step for span in chosen.spans)))
    part = rearrange(part, chosen.axes)
    return take(part, chosen.picks[0][1], chosen.picks[0][0]) if chosen.picks else part


def _spread(value: Tensor, old: Tensor, spans: list[_Span], add: bool) -> Tensor:
    """The window `old` with `value` written or added at every `step`-th element."""
    backward = [axis for axis, span in enumerate(spans) if span.step < 0]
    old = flip(old, backward) if backward else old
    hit: Any = True
    extents, value = value.valid_shape, value.fill(0)
    for axis, span in enumerate(spans):
        position = iota(old.shape, axis)
        source = position // abs(span.step)
        hit = ew.logical_and(hit, (position % abs(span.step) == 0) & (source < extents[axis]))
        value = value if abs(span.step) == 1 else take_along_axis(value, source, axis, fill_value=0)
    new = ew.where(hit, old + value if add else value, old)
    return flip(new, backward) if backward else new


@dataclasses.dataclass(frozen=True, eq=False)
class At:
    """`t.at[index]`, ready to be set or added to."""

    tensor: Tensor
    index: Any = ()

    def __getitem__(self, index: Any) -> At:
        return At(self.tensor, index)

    @naming_arguments
    def get(self) -> Tensor:
        return get_item(self.tensor, self.index)

    @naming_arguments
    def set(self, value: Any) -> Tensor:
        return self._updated(as_tensor(value), add=False)

    @naming_arguments
    def add(self, value: Any) -> Tensor:
        return self._updated(as_tensor(value), add=True)

    def _updated(self, value: Tensor, add: bool) -> Tensor:
        x = self.tensor
        chosen = _select(x, self.index)
        spans, value = chosen.spans, value.astype(x.dtype)
        if chosen.picks:
            [(axis, indices)] = chosen.picks
            if indices.ndim != 1:
                raise ShapeError(
                    f"`.at` takes 1-d indices, but their shape is {indices.shape}; use `jt.scatter`"
                )
            items = self.index if isinstance(self.index, tuple) else (self.index,)
            whole = At(x, tuple(slice(None) if item is indices else item for item in items))
            target = whole.get()
            updated = (scatter_add if add else scatter)(target, indices, value, axis)
            record_index(as_tensor(indices).ir, updated.ir, NEGATIVE_INDICES)
            return updated if target is x else whole.set(updated)
        shape = [1 if axis is None else -(-spans[axis].size // abs(spans[axis].step)) for axis in chosen.axes]
        while value.ndim > len(shape) and value.shape[0] == 1:
            value = value[0]
        placed = [chosen.axes.index(axis) if axis in chosen.axes else None for axis in range(x.ndim)]
        is_data = value.shape == tuple(shape)  # a broadcast value just fills whatever room there is
        value = rearrange(broadcast_to(value, shape), placed)
        if any(span.step != 1 for span in spans):
            value, add = _spread(value, _window(x, spans), spans, add), False
        elif any(span.limit is not None for span in spans):
            value = view(value, value.shape, [0] * x.ndim, [span.limit for span in spans])
        with checking(is_checking() and is_data):
            return _record(chosen, assemble(x, value, [span.offset for span in spans], add=add))
