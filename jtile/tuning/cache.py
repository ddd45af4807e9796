"""The tuning cache: one small JSON file for each program, shapes and hardware."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import jax

from jtile.lowering.cpu.machine.target import get_target
from jtile.lowering.passes.gradient_rules import drop_gradient_rules
from jtile.primitives.errors import Error
from jtile.primitives.hints import checked_hints
from jtile.primitives.ir import Region

VERSION = 1
DIRECTORY_VARIABLE = "JTILE_CACHE_DIR"
_MAX_BYTES = 1 << 20

Choices = dict[str, dict[str, Any]]  # for each kind of op, the options of `jt.tiles`


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def fingerprint(program: Region) -> str:
    """Stands for a program's ops and static types. Programs that share it at worst share poor hints."""
    steps = [
        [eqn.label, [[var.aval.shape, var.aval.dtype.name] for var in (*eqn.invars, *eqn.outvars)]]
        for eqn in drop_gradient_rules(program).walk()
    ]
    return _digest(steps)


class TuningCache:
    def __init__(self, directory: str | os.PathLike | None, backend: str) -> None:
        default = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jtile")
        self.directory = Path(directory or os.environ.get(DIRECTORY_VARIABLE) or default) / "tuning"
        target = get_target()
        self.hardware = [backend, jax.devices()[0].device_kind, target.cpu, target.lanes, target.workers]

    def _file(self, key: str) -> Path:
        return self.directory / f"{key}-{_digest(self.hardware)}-v{VERSION}.json"

    def load(self, key: str) -> Choices | None:
        """The stored choices; `None` if there are none, or if they cannot be read."""
        try:
            with self._file(key).open("rb") as file:
                entry = json.loads(file.read(_MAX_BYTES))
            hints = entry["hints"] if entry["version"] == VERSION else None
            return {site: checked_hints(**options) for site, options in hints.items()}  # type: ignore[union-attr]
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError, Error):
            return None

    def store(self, key: str, choices: Choices) -> None:
        """Replaces the entry in one step. Where the cache cannot be written, it stays as it is."""
        text = json.dumps({"version": VERSION, "hardware": self.hardware, "hints": choices}, indent=1)
        with contextlib.suppress(OSError):
            self.directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.directory) as scratch:
                (draft := Path(scratch, "entry")).write_text(text)
                draft.replace(self._file(key))
