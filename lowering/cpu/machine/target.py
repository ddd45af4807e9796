"""The machine that code is generated for."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
from dataclasses import dataclass

import llvmlite.binding as llvm

from jtile.lowering.cpu.machine import host
from jtile.primitives.errors import ArgumentError

TARGET_VARIABLE = "JTILE_CPU_TARGET"
_AVX2 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "popcnt")
_AVX512 = (*_AVX2, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
# The features that only some kernels can use, each with a text that is in the LLVM IR of those that can.
_OCCASIONAL = {"avx512bf16": ("bfloat",), "avx512vbmi": ("x i8>",), "avx512vnni": ("vpdpbusd", "pmadd")}
# All that machine code can need. Stored code names these by position, so new ones go at the end.
ABILITIES = ("x86_64", "aarch64", "linux", "darwin", "neon", *_AVX512, *_OCCASIONAL)


@dataclass(frozen=True)
class Target:
    """What the generator needs to know of a CPU. `features` are LLVM's names, without the `+`.

    `cpu` only tunes the code. It cannot stand for features, since a virtual machine may hide some.
    """

    architecture: str
    system: str
    cpu: str
    features: frozenset[str]
    workers: int
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10

    @property
    def is_x86(self) -> bool:
        return self.architecture == "x86_64"

    @property
    def has_avx512(self) -> bool:
        return self.features.issuperset(_AVX512)

    @property
    def lanes(self) -> int:
        """How many 32-bit elements a vector register holds."""
        if self.has_avx512:
            return 16
        return 8 if "avx2" in self.features else 4

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and not self.has_avx512 else 32

    @property
    def has_bf16_dot(self) -> bool:
        return self.has_avx512 and "avx512bf16" in self.features

    @property
    def has_int8_dot(self) -> bool:
        return self.has_avx512 and "avx512vnni" in self.features

    @property
    def abilities(self) -> frozenset[str]:
        return self.features | {self.architecture, self.system}

    def lacks(self, x86_feature: str) -> bool:
        return self.is_x86 and x86_feature not in self.features

    def for_module(self, text: str) -> Target:
        """This target without the features that a module cannot use, so that its code runs more widely."""
        unused = {name for name, signs in _OCCASIONAL.items() if not any(sign in text for sign in signs)}
        return dataclasses.replace(self, features=self.features - unused)


def get_target(name: str | None = None) -> Target:
    """The target called `name`, or else the one `JTILE_CPU_TARGET` names, or else the host."""
    name = name or os.environ.get(TARGET_VARIABLE, "host")
    targets = known_targets()
    if name not in targets:
        raise ArgumentError(f"there is no CPU target {name!r}; choose one of {', '.join(targets)}")
    return dataclasses.replace(targets[name], workers=host.workers())


@functools.cache
def known_targets() -> dict[str, Target]:
    architecture = llvm.get_process_triple().partition("-")[0].replace("arm64", "aarch64")
    present = {name for name, has in llvm.get_host_cpu_features().items() if has}
    known = (*_AVX512, *_OCCASIONAL) if present.issuperset(_AVX512) else _AVX2
    features = frozenset(present.intersection(known) if architecture == "x86_64" else {"neon"})
    # Some virtual machines report caches that no core has to itself, so the sizes are held to likely ones.
    l1, l2 = (
        min(max(host.cache_sizes().get(level, 0), least), most)
        for level, least, most in ((1, 32 << 10, 64 << 10), (2, 512 << 10, 2 << 20))
    )
    return {
        "host": Target(architecture, sys.platform, llvm.get_host_cpu_name(), features, 1, l1, l2),
        "avx512": Target("x86_64", sys.platform, "x86-64-v4", frozenset(_AVX512), 1, l2_bytes=1 << 20),
        "avx2": Target("x86_64", sys.platform, "x86-64-v3", frozenset(_AVX2), 1),
        "neon": Target("aarch64", sys.platform, "generic", frozenset({"neon"}), 1),
    }
