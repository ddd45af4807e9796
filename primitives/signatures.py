"""Errors for calls that do not fit a function's signature."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from jtile.primitives.errors import ArgumentError, DTypeError, Error

Function = TypeVar("Function", bound=Callable[..., Any])


def bind(name: str, signature: inspect.Signature, args: tuple, kwargs: dict) -> inspect.BoundArguments:
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        raise mismatch(name, signature, kwargs, error) from None


def mismatch(name: str, signature: inspect.Signature, kwargs: dict, error: TypeError) -> Error:
    """The error for a call that does not fit `signature`."""
    parameters = signature.parameters.values()
    plain = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
    if not takes_any and (unknown := kwargs.keys() - signature.parameters.keys()):
        return ArgumentError(f"{name}{plain}: got an unexpected keyword argument {min(unknown)!r}")
    return DTypeError(f"{name}{plain}: {error}")


def naming_arguments(function: Function) -> Function:
    """`function`, which tells a call that does not fit it what arguments it has."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TypeError:
            bind(function.__name__, inspect.signature(function), args, kwargs)
            raise

    return cast(Function, call)
