"""Every mistake a user can make, reported at the user's own line."""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import sys
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import jax


class Line(NamedTuple):
    """A place in the user's source."""

    file: str
    number: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f"{self.file}:{self.number}" + (f": {text}" if text else "")


_ROOT = Path(__file__).parent.parent
_LIBRARY_FILES = (
    *(f"{_ROOT / folder}{os.sep}" for folder in ("primitives", "lowering", "jtile")),
    f"{_ROOT}{os.sep}" if _ROOT.name == "jtile" and (_ROOT / "__init__.py").exists() else "\0",
    f"{Path(jax.__file__).parent}{os.sep}",
    contextlib.__file__,
    functools.__file__,
)
_pinned: ContextVar[Line | None] = ContextVar("pinned_line", default=None)


def user_line() -> Line | None:
    """The pinned line, or else the innermost frame outside jtile and JAX."""
    if line := _pinned.get():
        return line
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_LIBRARY_FILES):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno) if frame else None


def line_of(error: BaseException) -> Line | None:
    """The user's line at which `error` was raised."""
    lines = [
        Line(frame.f_code.co_filename, number) for frame, number in traceback.walk_tb(error.__traceback__)
    ]
    return next((line for line in reversed(lines) if not line.file.startswith(_LIBRARY_FILES)), None)


@contextlib.contextmanager
def at_line(line: Line | None) -> Iterator[None]:
    """Attributes the equations and errors made inside to `line`."""
    token = _pinned.set(line)
    try:
        yield
    finally:
        _pinned.reset(token)


class Error(Exception):
    """The base of all jtile errors. `line` is where in the user's source it arose."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.line = user_line()

    def __str__(self) -> str:
        return super().__str__() + (f"\n  at {self.line}" if self.line else "")


class ShapeError(Error, ValueError):
    """Shapes, ranks or axes do not fit together."""


class DTypeError(Error, TypeError):
    """A value has the wrong type."""


class ArgumentError(Error, ValueError):
    """An option has a value that makes no sense."""


class BoxError(Error, ValueError):
    """A valid box would be lost, or cannot be expressed."""


class TraceError(Error, TypeError):
    """A run-time value is used where Python needs it now, or outside its scope."""


class UnsupportedError(Error, NotImplementedError):
    """The program is well formed, but this back end or transformation cannot handle it."""


class FormatError(Error, ValueError):
    """Stored data is malformed, too large or from a newer version."""


class CheckError(Error, RuntimeError):
    """`check=True` found a fault at run time."""
