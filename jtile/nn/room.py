"""The check that rows have a place in a paged cache, made on the host before anything is written."""

from __future__ import annotations

from typing import Any

import numpy as np

import jtile as jt
from jtile.nn.checks import require_ints

_ADVICE = "the cache is unchanged"


def require_room(table: np.ndarray, pool: tuple[int, int], tokens: int, lengths: Any, counts: Any) -> None:
    """Each of the `counts` rows after `lengths` has a page of its own. `pool` is `(pages, page)`."""
    (batch, slots), (pages, page) = table.shape, pool
    starts = _per_sequence("lengths", lengths, batch)
    counts = np.maximum(_per_sequence("counts", tokens if counts is None else counts, batch), 0)
    for b in np.flatnonzero(counts > tokens)[:1]:
        raise jt.ArgumentError(f"sequence {b} is to take {counts[b]} rows, but there are {tokens}; {_ADVICE}")
    for b in np.flatnonzero((counts > 0) & ((starts < 0) | (starts + counts > slots * page)))[:1]:
        raise jt.ArgumentError(
            f"sequence {b} is to take {counts[b]} rows after {starts[b]}, but its table has room for "
            f"{slots * page}. Give it more slots, or 0 in `counts`; {_ADVICE}"
        )
    sequences, offsets = np.nonzero(np.arange(tokens) < counts[:, None])
    slot, row = np.divmod(starts[sequences] + offsets, page)
    numbers = table[sequences, slot].astype(np.int64)
    for n in np.flatnonzero((numbers < 0) | (numbers >= pages))[:1]:
        raise jt.ArgumentError(
            f"sequence {sequences[n]} needs slot {slot[n]} of its table, but that holds the page number "
            f"{numbers[n]} and there are {pages} pages. Give it a page, or 0 in `counts`; {_ADVICE}"
        )
    places, writes = np.unique(numbers * page + row, return_counts=True)
    for place in places[writes > 1][:1]:
        raise jt.ArgumentError(
            f"two new rows would both go to row {place % page} of page {place // page}. "
            f"Give each slot that is written a page of its own; {_ADVICE}"
        )


def _per_sequence(name: str, counts: Any, batch: int) -> np.ndarray:
    values = np.asarray(counts)
    values = values if values.shape else np.full(batch, values)
    require_ints(name, values, batch)
    return np.clip(values.astype(np.float64), -(2.0**53), 2.0**53).astype(np.int64)
