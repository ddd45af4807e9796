"""Searches for miscompilations: `make fuzz ARGS="--minutes 20"`."""

import argparse
import faulthandler
import itertools
import sys
import time
import traceback

import jax

from random_programs.derivatives import TRANSFORMS, examine_transform
from random_programs.search import WAYS, examine


def main():
    parser = argparse.ArgumentParser(prog="random_programs", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=1000, help="the first; with --minutes 0, the only one")
    parser.add_argument("--ways", nargs="+", choices=[*WAYS, *TRANSFORMS], default=list(WAYS))
    options = parser.parse_args()
    faulthandler.enable()
    deadline, faulty = time.monotonic() + 60 * options.minutes, set()
    for count, seed in enumerate(itertools.count(options.seed), 1):
        # One way a program: a new program finds more than the same one run again.
        way = options.ways[seed % len(options.ways)]
        print(f"\rseed {seed} on {way:10} {len(faulty)} faulty of {count}", end="", flush=True)
        try:
            (examine if way in WAYS else examine_transform)(seed, way)
        except Exception:
            faulty.add(seed)
            print(f"\nFAULT: seed {seed} on {way}\n{traceback.format_exc(-8)}")
        if count % 20 == 0:
            jax.clear_caches()
        if time.monotonic() > deadline:
            print(f"\n{count} programs, {len(faulty)} faulty: {sorted(faulty)}")
            return bool(faulty)


sys.exit(main())
