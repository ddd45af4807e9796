"""Programs as text. JAX's printer would take a variable that only a nested region uses for unused."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any


def region_text(region: Any) -> str:
    return "\n".join(_Printer().region(region, ""))


class _Printer:
    def __init__(self) -> None:
        self.numbers: dict[Any, int] = {}

    def name(self, var: Any) -> str:
        return f"%{self.numbers.setdefault(var, len(self.numbers))}"

    def binders(self, variables: Iterable[Any]) -> str:
        return " ".join(f"{self.name(var)}:{var.aval}" for var in variables)

    def region(self, region: Any, indent: str, title: str = "") -> Iterator[str]:
        yield f"{indent}{title}{{ lambda {self.binders(region.invars)}".rstrip() + ". let"
        for eqn in region.eqns:
            yield from self.equation(eqn, indent + "    ")
        yield f"{indent}  in ({', '.join(map(self.name, region.outvars))}) }}"

    def equation(self, eqn: Any, indent: str) -> Iterator[str]:
        nested, shown = [], []
        for key, value in eqn.params.items():
            items = value if type(value) is tuple else (value,)
            if regions := [item for item in items if any(item is one for one in eqn.regions)]:
                nested += [
                    (f"{key}[{n}]=" if value is items else f"{key}=", one) for n, one in enumerate(regions)
                ]
            elif not (value is None or (type(value) in (tuple, str) and not value and key != "shape")):
                shown.append(f"{key}={value!r}" if isinstance(value, str) else f"{key}={value}")
        params = f"[{' '.join(shown)}]" if shown else ""
        operands = "".join(f" {self.name(var)}" for var in eqn.invars)
        yield f"{indent}{self.binders(eqn.outvars)} = {eqn.primitive}{params}{operands}"
        for title, region in nested:
            yield from self.region(region, indent + "  ", title)
