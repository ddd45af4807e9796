"""`jt.explain`: the plans of all the kernels that a JAX function calls."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from jtile.call import Call
from jtile.functions import Staged
from jtile.kernels import Kernel
from jtile.reports.explanation import Explanation
from jtile.reports.kernels import KernelReport


@dataclasses.dataclass(frozen=True, repr=False)
class Plans:
    """One `Explanation` for each distinct kernel call, in order."""

    calls: tuple[Explanation, ...]

    @property
    def kernels(self) -> tuple[KernelReport, ...]:
        return tuple(kernel for call in self.calls for kernel in call.kernels)

    def to_dict(self) -> dict[str, Any]:
        return {"calls": [call.to_dict() for call in self.calls]}

    def _repr_html_(self) -> str:
        return "".join(call._repr_html_() for call in self.calls)

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.calls))


def explain_call(call: Call) -> Explanation:
    names = [f"arg{n}" for n in range(len(call.program.invars))]
    return Explanation(call.program, names, call.name, call.backend, None)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plans:
    """The compiler's plans for any JAX function that calls kernels, such as a gradient."""
    if isinstance(fn, Kernel):
        return Plans((fn.explain(*args, **kwargs),))
    return Plans(tuple(map(explain_call, Staged.of(fn, args, kwargs).calls)))
