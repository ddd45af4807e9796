"""Every private JAX import and every difference between JAX versions."""

from __future__ import annotations

from typing import Any

from jax.extend import core


def debug_info(name: str) -> Any:
    return core.DebugInfo("jtile", name, None, None)


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, list[Any]]:
    """A jaxpr and its constants. Before JAX 0.11 a closed jaxpr is a wrapper of its own."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))
