"""Vector loads and stores whose lanes lie at constant offsets: the cheapest form that the offsets allow.

Only the first `count` lanes take part; `None` means all of them.
"""

from __future__ import annotations

from collections.abc import Sequence

from jtile.lowering.cpu.llvm import I1, I32, I64, PTR, Builder, Int, Type, Value, known

MAX_SPAN = 4  # lanes that spread over at most this many vectors are shuffled rather than gathered


def load(builder: Builder, element: Type, pointer: Value, offsets: Sequence[int], count: Int | None) -> Value:
    """A vector, or a scalar if all lanes are at one place. Unused lanes hold anything."""
    lanes, used = len(offsets), _used(offsets, count)
    if not any(used):
        return builder.load(element, pointer)
    if used == list(range(len(used))):
        return _load_run(builder, element.of(lanes), pointer, count)
    low, span = min(used), max(used) - min(used) + 1
    width = 1 << (span - 1).bit_length()
    if span > MAX_SPAN * lanes or not (_is_static(count) or _is_rising(used)):
        return gather(
            builder, element, _pointers(builder, element, pointer, offsets), _mask(builder, count, lanes)
        )
    reach = span if _is_static(count) else _reach(builder, used, count)
    run = _load_run(builder, element.of(width), builder.offset(pointer, element, low), reach)
    return builder.shuffle(run, None, [offset - low for offset in used] + [0] * (lanes - len(used)))


def gather(builder: Builder, element: Type, pointers: Value, mask: Value | None) -> Value:
    """A load from each lane's own address. Masked-off lanes hold anything."""
    type = element.of(pointers.lanes)
    if mask is None or (builder.target.has_avx512 and element.bits >= 32):
        return builder.load(type, pointers, mask)
    # This becomes a load per lane. Pointing the idle ones somewhere harmless spares a branch for each.
    harmless = Value(PTR, builder.module.data(bytes(8)), builder)
    return builder.load(type, builder.select(mask, pointers, harmless))


def store(builder: Builder, x: Value, pointer: Value, offsets: Sequence[int], count: Int | None) -> None:
    used = _used(offsets, count)
    if used == list(range(len(used))):
        if isinstance(known(count), int) and not builder.target.has_avx512:
            builder.store(builder.shuffle(x, None, used), pointer)
        else:
            _store_run(builder, x, pointer, count)
    elif builder.target.has_avx512 and _is_static(count) and 0 <= min(used) < max(used) < MAX_SPAN * x.lanes:
        places = range(1 << max(used).bit_length())
        spread = builder.shuffle(x, None, [used.index(place) if place in used else 0 for place in places])
        builder.store(spread, pointer, builder.constant(I1.of(len(places)), [p in used for p in places]))
    else:
        builder.store(x, _pointers(builder, x.type, pointer, offsets), _mask(builder, count, x.lanes))


def _store_run(builder: Builder, x: Value, pointer: Value, count: Int | None) -> None:
    """LLVM turns a masked store of one truncated integer into a store too wide, so it never sees one."""
    if count is None or x.type.is_float or x.lanes == 1:
        return builder.store(x, pointer, _mask(builder, count, x.lanes))
    builder.branch(
        builder.compare("==", count, 1),
        lambda: builder.store(builder.extract(x, 0), pointer),
        lambda: builder.store(x, pointer, _mask(builder, count, x.lanes)),
    )


def _is_static(count: Int | None) -> bool:
    return not isinstance(known(count), Value)


def _is_rising(offsets: list[int]) -> bool:
    return offsets == [lane * offsets[1] for lane in range(len(offsets))] and offsets[1] > 0


def _reach(builder: Builder, offsets: list[int], count: Int | None) -> Int:
    """One past the last element that evenly spaced lanes use."""
    assert count is not None
    return (count - 1) * offsets[1] + 1


def _used(offsets: Sequence[int], count: Int | None) -> list[int]:
    return list(offsets[: known(count)] if _is_static(count) else offsets)


def _mask(builder: Builder, count: Int | None, lanes: int) -> Value | None:
    return None if count is None or known(count) == lanes else builder.first_lanes(count, lanes)


def _pointers(builder: Builder, element: Type, pointer: Value, offsets: Sequence[int]) -> Value:
    type = I32 if max(map(abs, offsets)) < 1 << 31 else I64
    return builder.offset(pointer, element, builder.constant(type.of(len(offsets)), list(offsets)))


def _load_run(builder: Builder, type: Type, pointer: Value, count: Int | None) -> Value:
    if isinstance(count := known(count), int) and count < type.lanes and not builder.target.has_avx512:
        run = builder.load(type.of(count), pointer)
        return builder.shuffle(run, None, [*range(count)] + [0] * (type.lanes - count))
    return builder.load(type, pointer, _mask(builder, count, type.lanes))
