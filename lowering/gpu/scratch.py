"""Where a block keeps its tiles: in shared memory while that lasts, and then in global memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

SHARED_WORDS = 30 << 10  # the rest of the 227 KB is for the operands of `wgmma`


class Slot(NamedTuple):
    """A run of 32-bit words in a block's shared memory, or in its share of the workspace."""

    shared: bool
    start: int
    stop: int


class Scratch:
    def __init__(self) -> None:
        self.shared_words = self.workspace_words = 0  # the most that has been needed

    def claim(self, words: int, taken: Iterable[Slot]) -> Slot:
        """The first run of `words` that overlaps none of `taken`."""
        in_order = sorted(taken, key=lambda slot: slot.start)
        slot = _first_gap(True, words, in_order)
        if slot.stop <= SHARED_WORDS:
            self.shared_words = max(self.shared_words, slot.stop)
            return slot
        slot = _first_gap(False, words, in_order)
        self.workspace_words = max(self.workspace_words, slot.stop)
        return slot


def _first_gap(shared: bool, words: int, taken: list[Slot]) -> Slot:
    start = 0
    for slot in taken:
        if slot.shared == shared and slot.start < start + words:
            start = max(start, slot.stop)
    return Slot(shared, start, start + words)
