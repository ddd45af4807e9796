"""Times jtile beside its peers and the hardware's floor, and says which goals are met."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import importlib.metadata
import json
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

import jax

from benchmarks import context, pytorch, rows
from benchmarks.goals import Mean, Result, Verdict
from benchmarks.harness import Row, measure
from jtile.lowering.cpu.machine import limits

LINE = "{:<44} {:>9} {:>7} {:>9} {:>7} {:>9} {:>8}  {}"
HEADINGS = ("row", "jtile", "speedup", "floor", "error", "1st call", "temp", "peers")


def everything() -> tuple[list[Row], list[Mean]]:
    modules = [
        importlib.import_module(f"{rows.__name__}.{m.name}") for m in pkgutil.iter_modules(rows.__path__)
    ]
    return [row for m in modules for row in m.ROWS], [
        mean for m in modules for mean in getattr(m, "MEANS", ())
    ]


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def describe_machine() -> dict[str, Any]:
    packages = ["jax", "llvmlite", *(["torch"] if pytorch.INSTALLED else [])]
    rates = {"memory GB/s": limits.bandwidth(), "float32 GFLOP/s": limits.flop_rate(False)}
    if limits.TARGET.has_bf16_dot:
        rates["bfloat16 GFLOP/s"] = limits.flop_rate(True)
    return {
        "device": jax.devices()[0].device_kind,
        "cpu": limits.TARGET.cpu,
        "cores": limits.TARGET.workers,
        **{name: round(rate / 1e9, 1) for name, rate in rates.items()},
        **{name: importlib.metadata.version(name) for name in packages},
    }


def describe_result(result: Result) -> str:
    speedup = result.speedup()
    return LINE.format(
        result.name,
        duration(result.seconds),
        "-" if speedup is None else f"{speedup:.2f}x",
        "-" if result.floor is None else duration(result.floor),
        "-" if result.error is None else f"{result.error:.0e}",
        duration(result.first_call),
        "-" if result.temporary_bytes is None else f"{result.temporary_bytes / 1e6:.1f} MB",
        ", ".join(f"{name} {duration(seconds)}" for name, seconds in result.peers.items()),
    )


def describe_verdicts(verdicts: list[Verdict]) -> str:
    return "; ".join(f"{'met' if v.met else 'MISSED'} {v.goal} ({v.measured:.3g})" for v in verdicts)


def show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)


def run(chosen: list[Row], means: list[Mean]) -> dict[str, Any]:
    results: dict[str, Result] = {}
    verdicts: dict[str, list[Verdict]] = {}
    failures: dict[str, str] = {}
    print(LINE.format(*HEADINGS), flush=True)
    for number, row in enumerate(chosen, 1):
        show_progress(f"[{number}/{len(chosen)}] {row.name}")
        try:
            results[row.name] = result = measure(row)
        except Exception as error:  # the other rows are still worth having
            failures[row.name] = f"{type(error).__name__}: {error}"
            lines = [row.name]
        else:
            verdicts[row.name] = [verdict for goal in row.goals if (verdict := goal.judge(result))]
            lines = [describe_result(result), describe_verdicts(verdicts[row.name])]
            if not result.is_right:
                failures[row.name] = f"the error exceeds {result.tolerance:g}"
        if row.name in failures:
            lines.append(f"FAILED: {failures[row.name]}")
        show_progress("")
        print(*filter(None, lines), sep="\n    ", flush=True)
    for mean in means:
        if set(mean.rows) <= set(results) and (
            verdict := mean.goal.judge(*map(results.__getitem__, mean.rows))
        ):
            verdicts[mean.name] = [verdict]
            print(f"{mean.name}: {describe_verdicts([verdict])}")
    met = [verdict.met for group in verdicts.values() for verdict in group]
    print(f"\n{sum(met)} of {len(met)} goals met; {len(failures)} of {len(chosen)} rows failed")
    return {
        "rows": [dataclasses.asdict(result) for result in results.values()],
        "goals": {name: [verdict._asdict() for verdict in group] for name, group in verdicts.items()},
        "failures": failures,
    }


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("filters", nargs="*", help="regular expressions; a row runs if one is in its name")
    parser.add_argument("--list", action="store_true", help="only print the rows' names")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the results")
    parser.add_argument("--plot", type=Path, metavar="SVG", help="also plot attention's time against context")
    options = parser.parse_args(arguments)
    all_rows, means = everything()
    try:
        chosen = [row for row in all_rows if re.search("|".join(options.filters), row.name)]
    except re.error as error:
        parser.error(f"the filters {options.filters} are not regular expressions: {error}")
    if not chosen:
        parser.error(f"no row matches {options.filters}; --list prints their names")
    if options.list:
        print(*(row.name for row in chosen), sep="\n")
        return 0
    description = describe_machine()
    print(", ".join(f"{name} {value}" for name, value in description.items()), end="\n\n")
    report = {"machine": description, **run(chosen, means)}
    if options.json:
        options.json.write_text(json.dumps(report, indent=1))
    if options.plot:
        context.plot(options.plot)
    return 1 if report["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
