"""A row's measurements, and the goals they are held against."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass
class Result:
    """Times are in seconds."""

    name: str
    seconds: float
    peers: dict[str, float]
    floor: float | None
    error: float | None
    tolerance: float | None
    first_call: float  # tracing, compiling and one run
    temporary_bytes: int | None

    def speedup(self, peer: str = "") -> float | None:
        """Over the fastest peer whose name starts with `peer`; None if there is no such peer."""
        times = [seconds for name, seconds in self.peers.items() if name.startswith(peer)]
        return min(times) / self.seconds if times else None

    @property
    def is_right(self) -> bool:
        return self.error is None or self.tolerance is None or self.error <= self.tolerance


class Verdict(NamedTuple):
    goal: str
    measured: float
    met: bool


@dataclass
class Goal:
    """Met if `figure(result)` is at least `limit` or, with `at_most`, no more than it."""

    text: str
    figure: Callable[[Result], float | None]
    limit: float
    at_most: bool = False

    def judge(self, *results: Result) -> Verdict | None:
        """Several results are judged by their geometric mean. None if a peer is missing."""
        figures = [figure for result in results if (figure := self.figure(result)) is not None]
        if len(figures) < len(results):
            return None
        measured = statistics.geometric_mean(figures) if len(figures) > 1 else figures[0]
        return Verdict(
            self.text, measured, measured <= self.limit if self.at_most else measured >= self.limit
        )


class Mean(NamedTuple):
    """A goal for the geometric mean of some rows, judged when all of them have run."""

    name: str
    rows: Sequence[str]
    goal: Goal


def faster(factor: float, than: str = "") -> Goal:
    return Goal(f"≥{factor:g}x {than or 'best peer'}", lambda result: result.speedup(than), factor)


def within(factor: float, of: str) -> Goal:
    def slowdown(result: Result) -> float:
        return result.seconds / result.peers[of]

    return Goal(f"≤{factor:g}x the time of {of}", slowdown, factor, at_most=True)


def near_floor(factor: float) -> Goal:
    return Goal(
        f"≤{factor:g}x floor", lambda result: result.floor and result.seconds / result.floor, factor, True
    )


def first_call_under(seconds: float) -> Goal:
    return Goal(f"first call ≤{seconds:g} s", lambda result: result.first_call, seconds, at_most=True)


def temporaries_under(megabytes: float) -> Goal:
    def used(result: Result) -> float | None:
        return result.temporary_bytes and result.temporary_bytes / 1e6

    return Goal(f"temporaries ≤{megabytes:g} MB", used, megabytes, at_most=True)
