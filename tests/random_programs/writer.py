"""Writes a program line by line, running each line on the model to learn the shapes."""

import contextlib
import itertools
import math
import random
import textwrap

import numpy as np

import jtile as jt
from random_programs import values
from random_programs.case import DTYPES, MODEL_NAMES, as_model_value

FLOATS = ("f32", "f16", "bf16")
INTEGERS = ("i32", "i16", "i8", "u8", "u16", "u32")
NUMBERS = (*FLOATS, *INTEGERS)
ANY = (*NUMBERS, "bool", "f8")
_SIZES = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 16, 17)
_LARGE_SIZES = (16, 24, 31, 32, 33, 48, 64, 65, 100, 130, 257)
_EXTREMES = (2**31 - 1, -(2**31), 2**30, -1)
MAX_ELEMENTS = 40_000


class Writer:
    def __init__(self, seed, smooth, x64):
        self.random, self.smooth, self.x64 = random.Random(seed), smooth, x64
        self.large = self.chance(0.35)
        self.names = dict(MODEL_NAMES)  # the model's value of each variable, on some input
        self.lines, self.parameters = [], {}
        self.tensors, self.scalars, self.indices = [], [], []  # those in scope
        self.used = set()
        self.depth = 0
        self._numbers, self._samples = itertools.count(), {}

    # Chance

    def chance(self, probability):
        return self.random.random() < probability

    def one_of(self, *choices):
        return self.random.choice(choices)

    def between(self, lo, hi):
        return self.random.randint(lo, hi)

    def size(self):
        if self.chance(0.01):
            return 0
        return self.one_of(*_LARGE_SIZES) if self.large and self.chance(0.5) else self.one_of(*_SIZES)

    def sizes(self, rank):
        while math.prod(shape := tuple(self.size() for _ in range(rank))) > MAX_ELEMENTS // 2:
            pass
        return shape

    def with_wide(self, names):
        """In 64-bit mode, the 64-bit types go wherever the 16-bit ones do."""
        wide = {"f16": "f64", "i16": "i64", "u16": "u64"} if self.x64 else {}
        return [*names, *(wide[name] for name in names if name in wide)]

    def dtype(self, allowed=NUMBERS):
        allowed = self.with_wide(allowed)
        if self.smooth:
            allowed = [name for name in allowed if name == "f32"] or allowed
        return self.one_of(*allowed) if self.chance(0.5) else allowed[0]

    # Lines

    def fresh(self, stem):
        return f"{stem}{next(self._numbers)}"

    def write(self, text):
        self.lines.append(text)
        exec(text, self.names)

    def let(self, expression, stem="t", listed=True):
        """Names a value. Unless it is `listed`, no later statement picks it."""
        self.write(f"{(name := self.fresh(stem))} = {expression}")
        if listed and math.prod(self.shape(name)) <= MAX_ELEMENTS:
            self.tensors.append(name)
        return name

    @contextlib.contextmanager
    def block(self, header, own_scope=True):
        """The lines written inside are indented under `header`."""
        lines, self.lines = self.lines, []
        scope = [list(names) for names in (self.tensors, self.scalars, self.indices)]
        self.depth += 1
        yield
        self.depth -= 1
        text, self.lines = header + "\n" + textwrap.indent("\n".join(self.lines or ["pass"]), "    "), lines
        if own_scope:
            self.tensors, self.scalars, self.indices = scope
        self.write(text) if own_scope else self.lines.append(text)

    def shape(self, name):
        return self.names[name].shape

    def type_of(self, name):
        return next((short for short, dtype in DTYPES.items() if dtype == self.names[name].dtype), "")

    # Inputs

    def parameter(self, stem, dtype, draw):
        self.parameters[name := self.fresh(stem)] = (dtype, draw)
        self._samples[name] = draw(np.random.default_rng(0), self._samples)
        self.names[name] = as_model_value(self._samples[name], dtype)
        return name

    def argument(self, lo, hi, extreme=False):
        """A scalar argument, as a rule between `lo` and `hi`."""

        def draw(rng, _):
            odd = (0, -1, hi + 2, *_EXTREMES * extreme)
            return int(rng.choice(odd) if rng.random() < 0.08 else rng.integers(lo, hi + 1))

        return self.parameter("n", None, draw)

    def table(self, shape, lo, hi):
        return self.parameter(
            "table", DTYPES["i32"], lambda rng, _: rng.integers(lo, hi + 1, shape, np.int32)
        )

    def array(self, shape, dtype, lengths=(), layout=None):
        """An array argument. A float one holds NaN beyond `lengths`, which are scalar arguments or `None`."""
        kind, continuous = DTYPES[dtype], self.smooth or self.chance(0.2)

        def draw(rng, drawn):
            data = rng.integers(0 if kind.kind in "ub" else -8, 2 if dtype == "bool" else 9, shape)
            if values.is_float(kind):
                data = rng.uniform(-2, 2, shape) if continuous else data / 4
                for axis, length in enumerate(lengths):
                    np.moveaxis(data, axis, 0)[max(drawn[length], 0) if length else len(data.flat) :] = np.nan
            data = data.astype(kind)
            return jt.Packed(values.packed_data(data, layout), layout, shape[-2:]) if layout else data

        return self.parameter("x", kind, draw)

    def new_tensor(self, shape, dtype):
        lengths = [self.argument(n // 2, n + 1, True) if self.chance(0.3) else None for n in shape]
        name = self.array(shape, dtype, lengths)
        if not any(lengths):
            self.tensors.append(name)
            return name
        return self.let(f"jt.view({name}, {shape}, {(0,) * len(shape)}, valid={listed(lengths)})")

    # Scalars

    def natural(self, most):
        """A scalar that is seldom above `most`, never huge, and negative only if an input is."""
        kinds = [
            lambda: str(self.between(0, most)),
            lambda: self.argument(0, most),
            lambda: self._entry(most),
        ]
        if self.indices:
            kinds += [lambda: self.one_of(*self.indices)] * 2
        if self.scalars:
            kinds.append(lambda: f"{self.one_of(*self.scalars)} % {most + 1}")
        return self.one_of(*kinds)()

    def _entry(self, most):
        shape = tuple(self.between(4, 12) for _ in range(self.one_of(1, 1, 2)))
        places = ", ".join(self.natural(3) for _ in shape)
        return (
            f"jt.read({self.table(shape, -self.chance(0.3), most)}, {places}{self.one_of('', ', default=1')})"
        )

    def scalar(self, depth=2):
        """Any integer expression."""
        if not depth or self.chance(0.2):
            return self.one_of(*self.scalars) if self.scalars and self.chance(0.4) else f"({self.natural(8)})"
        forms = ["({a} + {b})", "({a} - {b})", "({a} * {k})", "({a} // {k})", "({a} % {k})", "({a} - {k})"]
        forms += ["jt.minimum({a}, {b})", "jt.maximum({a}, {b})", "jt.cdiv({a}, {k})", "({a} * ({b} % 4))"]
        forms += [
            "jt.floor_divide({a}, 2 * {b} + 1)",
            "jt.mod({a}, {b})",
            "({a} & {b})",
            "({a} ^ {k})",
            "jt.where({a} < {k}, {b}, {k})",
        ]
        form = self.one_of(*forms)
        second = "{b}" in form and self.scalar(depth - 1)
        return form.format(a=self.scalar(depth - 1), b=second, k=self.one_of(-3, -1, 2, 2, 3, 4, 8))

    def typed_scalar(self, depth=2):
        """An expression over 0-d arguments of any integer type and size, which the model takes as tensors."""
        if not depth or self.chance(0.2):
            kind = DTYPES[self.dtype(INTEGERS[:3] if self.x64 and self.chance(0.5) else INTEGERS)]
            kind = DTYPES["u32"] if kind == np.uint64 else kind  # beside a signed type it gives a float
            info = np.iinfo(kind)
            ends = [0, 1, 7, 100, info.max, info.max - 1, info.max // 2 + 1, info.min, info.min + 1]
            return self.parameter("k", kind, lambda rng, _: np.array(ends[rng.integers(len(ends))], kind))
        a, b = self.typed_scalar(depth - 1), self.typed_scalar(depth - 1)
        names = "add subtract multiply minimum maximum bitwise_and bitwise_or bitwise_xor"
        forms = [f"jt.{name}({a}, {b})" for name in names.split()]
        forms += [f"jt.{name}({a}, jt.bitwise_or({b}, 1))" for name in ("floor_divide", "mod")]
        return self.one_of(
            *forms, f"jt.invert({a})", f"jt.abs({a})", f"jt.where(jt.less({a}, {b}), {a}, {b})"
        )

    def condition(self):
        if self.indices and self.chance(0.3) and (index := self.one_of(*self.indices)).isidentifier():
            return f"jt.is_loop_{self.one_of('begin', 'end')}({index})"
        test = f"({self.scalar(1)} {self.one_of('<', '<=', '>', '>=', '==', '!=')} {self.scalar(0)})"
        return f"({test} {self.one_of('&', '|')} {self.condition()})" if self.chance(0.2) else test

    def offset(self, room):
        """An offset at which a window usually has `room` to move."""
        most = max(room, 0) + self.chance(0.3)
        if self.chance(0.45):
            return str(self.one_of(0, self.between(0, most)))
        if self.chance(0.15):
            return self.one_of(
                lambda: self.argument(0, most, True), lambda: f"jt.maximum({self.scalar()}, 0)"
            )()
        stride = self.one_of(1, 1, 2, 4)
        return f"{self.natural(most // stride)}{f' * {stride}' * (stride > 1)}"

    def length(self, size):
        """A valid extent that usually keeps most of `size`."""
        return self.one_of(
            lambda: self.argument(size // 2, size + 1, True),
            lambda: f"{size} - {self.natural(size // 2)}",
            lambda: f"{size // 2 + 1} + {self.natural(size // 2)}",
        )()

    # Tensors

    def _recent(self, names):
        fresh = [name for name in names if name not in self.used]
        name = fresh[-1] if fresh and self.chance(0.6) else self.one_of(*names[-self.one_of(3, 100) :])
        self.used.add(name)
        return name

    def cast(self, name, allowed):
        if self.type_of(name) in (self.with_wide(allowed) if len(allowed) > 1 else allowed):
            return name
        return self.let(
            f"{name}.astype({self.dtype(allowed) if len(allowed) > 1 else allowed[0]})", listed=False
        )

    def pick(self, dtypes=ANY, ranks=(1, 2, 2, 2, 3, 4)):
        """A tensor of one of `dtypes` and `ranks`; a new input if there is none."""
        fitting = [name for name in self.tensors if len(self.shape(name)) in ranks]
        if not fitting or self.chance(0.05):
            fitting = [self.new_tensor(self.sizes(self.one_of(*ranks) or 1), self.dtype(dtypes))]
        return self.cast(self._recent(fitting), dtypes)

    def window(self, name, shape):
        offsets = [self.offset(have - want) for have, want in zip(self.shape(name), shape)]
        lengths = [self.length(size) if self.chance(0.15) else None for size in shape]
        return (
            f"jt.view({name}, {tuple(shape)}, {listed(offsets)}{f', valid={listed(lengths)}' * any(lengths)})"
        )

    def shaped(self, shape, dtype):
        """A tensor of exactly this type, made from those in scope where that is possible."""
        shape = tuple(shape)
        same = [name for name in self.tensors if self.shape(name) == shape]
        near = [name for name in self.tensors if len(self.shape(name)) == len(shape)]
        if same and self.chance(0.8):
            name = self._recent(same)
        elif near and shape and self.chance(0.7):
            window = self.window(self._recent(near), shape)
            name = self.let(f"jt.fill({window}, 1)" if self.chance(0.3) else window, listed=False)
        elif shape:
            self.used.add(name := self.new_tensor(shape, dtype))
        else:
            name = self.let(f"jt.full((), 1, {dtype})", listed=False)
        return self.cast(name, [dtype])

    def beside(self, name, dtype=None):
        """A tensor that broadcasts with `name`."""
        shape = self.shape(name)
        if self.chance(0.3):
            shape = [1 if self.chance(0.5) else size for size in shape[self.between(0, len(shape)) :]]
        return self.shaped(shape, dtype or self.type_of(name))


def listed(items):
    return f"({', '.join(map(str, items))}{',' * (len(items) == 1)})"
