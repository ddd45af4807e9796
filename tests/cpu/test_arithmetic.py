"""Elementwise primitives as the CPU back end emits them, against NumPy, XLA and mpmath."""

import dataclasses
import functools
import itertools
import operator
import re
from pathlib import Path

import fit_polynomials
import jax
import jax.numpy as jnp
import ml_dtypes
import mpmath as mp
import numpy as np
import pytest
from jax import lax

from jtile.lowering.cpu.codegen import arithmetic
from jtile.lowering.cpu.codegen.conversions import from_memory, memory_type, to_memory
from jtile.lowering.cpu.codegen.vector_math import coefficients
from jtile.lowering.cpu.llvm import I64, PTR, VOID, Module
from jtile.lowering.cpu.machine.target import get_target
from jtile.lowering.cpu.runtime import machine_code
from jtile.lowering.cpu.runtime.custom_call import native_call
from jtile.primitives.errors import UnsupportedError

ROOT = Path(__file__).parents[2]
HOST = get_target("host")
NARROW = [jnp.dtype(name) for name in ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")]
FLOATS = [*NARROW, np.dtype("float32"), np.dtype("float64")]
INTEGERS = [np.dtype(f"{sign}int{width}") for sign in ("", "u") for width in (8, 16, 32, 64)]
DTYPES = [*FLOATS, *INTEGERS, np.dtype(bool)]
# Scalars, the host's vectors, and a narrower target's.
OLD_X86 = dataclasses.replace(HOST, features=frozenset({"avx"}))  # no FMA, and no float16 conversions
MACHINES = [
    *[(OLD_X86, 4)] * HOST.is_x86,
    (HOST, 1),
    (HOST, HOST.lanes),
    *([(get_target("avx2"), 8)] if HOST.has_avx512 else []),
]
on_each_machine = pytest.mark.parametrize("machine", MACHINES, ids=lambda m: f"{m[0].cpu}-{m[1]}")


@pytest.fixture(autouse=True)
def wide_and_quiet():
    with jax.enable_x64(True), np.errstate(all="ignore"):
        yield


def elementwise_module(fn, dtypes, length, target, lanes):
    """A kernel that applies `fn`, which gives a list, to arrays of `length` elements."""
    closed = jax.make_jaxpr(lambda *xs: fn(*xs))(*(jax.ShapeDtypeStruct((), dtype) for dtype in dtypes))
    out_dtypes, module = [aval.dtype for aval in closed.out_avals], Module(target)
    b = module.function("tasks", I64, [PTR])
    b.ret(b.value(length // lanes))
    b = module.function("tile", VOID, [PTR, PTR, I64])
    places = [
        b.offset(b.load(PTR, b.offset(b.args[0], PTR, i)), memory_type(dtype), b.args[2] * lanes)
        for i, dtype in enumerate([*dtypes, *out_dtypes])
    ]
    args = [from_memory(b.load(memory_type(t).of(lanes), place), t) for place, t in zip(places, dtypes)]
    for x, place, dtype in zip(arithmetic.evaluate(b, closed.jaxpr, args), places[len(args) :], out_dtypes):
        b.store(to_memory(x, dtype), place)
    b.ret()
    return str(module), out_dtypes


def run(fn, *arrays, machine=MACHINES[1]):
    size = len(arrays[0])
    padded = [np.resize(x, size + -size % 16) for x in arrays]
    text, dtypes = elementwise_module(fn, [x.dtype for x in arrays], len(padded[0]), *machine)
    out_types = [jax.ShapeDtypeStruct(padded[0].shape, dtype) for dtype in dtypes]
    call = jax.jit(lambda *xs: native_call(text, xs, out_types, target=machine[0]))
    return [np.asarray(x)[:size] for x in call(*padded)]


def assert_same(actual, expected, name, *inputs, signed_zeros=True):
    expected = np.asarray(expected)
    assert actual.dtype == expected.dtype, name
    same = actual == expected
    if actual.dtype in FLOATS:
        same &= (np.signbit(actual) == np.signbit(expected)) | (not signed_zeros)
        same |= np.isnan(actual) & np.isnan(expected)
    assert same.all(), (name, [x[~same][:5] for x in (*inputs, actual, expected)])


def is_subnormal(x):
    """For the types in which XLA takes those for zero."""
    flushed = x.dtype.name in ("bfloat16", "float32", "float64")
    return (x != 0) & (np.abs(x) < ml_dtypes.finfo(x.dtype).tiny) if flushed else np.zeros(x.shape, bool)


def edges(dtype):
    if dtype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        sizes = [0, 0.25, 0.5, 1, 1.5, 2, 2.5, 3, 7, 100, info.max, np.inf, np.nan]
        return np.array([sign * float(size) for size in sizes for sign in (1, -1)]).astype(dtype)
    info = np.iinfo(np.uint8 if dtype.kind == "b" else dtype)
    numbers = [0, 1, 2, 7, -1, -2, -7, info.bits - 1, info.bits, 100, info.max, info.min, info.min + 1]
    return np.array([n % 2**64 for n in numbers], np.uint64).astype(dtype)


def any_bits(dtype, count, seed=0):
    raw = np.random.default_rng(seed).integers(0, 256, count * dtype.itemsize, np.uint8)
    values = raw > 127 if dtype.kind == "b" else raw.view(dtype)
    return np.where(is_subnormal(values), np.ones((), dtype), values)


def pairs(dtype, count=500):
    x, y = np.meshgrid(edges(dtype), edges(dtype))
    return [np.concatenate([v.ravel(), any_bits(dtype, count, seed)]) for seed, v in enumerate((x, y))]


# Exact operations

COMPARISONS = {name: getattr(lax, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
BOOL_OPS = {
    **COMPARISONS,
    **{name: getattr(lax, name) for name in ("max", "min", "bitwise_and", "bitwise_or", "bitwise_xor")},
    "not": lambda x, y: lax.bitwise_not(x),
    "select": lambda x, y: lax.select(lax.lt(x, y), x, y),
}
INTEGER_OPS = {
    **BOOL_OPS,
    **{name: getattr(lax, name) for name in ("add", "sub", "mul", "div", "rem", "shift_left")},
    **{name: getattr(lax, name) for name in ("shift_right_logical", "shift_right_arithmetic")},
    "neg": lambda x, y: lax.neg(x),
    "sign": lambda x, y: lax.sign(x),
    "clz": lambda x, y: lax.clz(x),
    "population_count": lambda x, y: lax.population_count(x),
    "abs": lambda x, y: lax.abs(x) if x.dtype.kind == "i" else x,
    "div by constants": lambda x, y: sum(lax.div(x, np.int8(n).astype(x.dtype)) for n in (7, 0, -1)),
    "constant div": lambda x, y: lax.div(x.dtype.type(np.iinfo(x.dtype).min), y),
    "cube": lambda x, y: lax.integer_pow(x, 3),
    "clamp": lambda x, y: lax.clamp(x.dtype.type(3), x, y),
    "select of three": lambda x, y: lax.select_n(lax.min((x & 3).astype("int32"), np.int32(2)), x, y, x + y),
}
FLOAT_OPS = {  # each with its NumPy twin
    **{name: (op, getattr(operator, name)) for name, op in COMPARISONS.items()},
    "add": (lax.add, np.add),
    "sub": (lax.sub, np.subtract),
    "mul": (lax.mul, np.multiply),
    "div": (lax.div, np.divide),
    "rem": (lax.rem, np.fmod),
    "max": (lax.max, np.maximum),
    "min": (lax.min, np.minimum),
    "max with a constant": (lambda x, y: lax.max(x, x.dtype.type(2)), lambda x, y: np.maximum(x, 2)),
    "min with NaN": (lambda x, y: lax.min(x, x.dtype.type(np.nan)), lambda x, y: x * np.nan),
    "sign": (lambda x, y: lax.sign(x), lambda x, y: np.copysign(np.sign(x), x)),
    "sqrt": (lambda x, y: lax.sqrt(x), lambda x, y: np.sqrt(x)),
    "floor": (lambda x, y: lax.floor(x), lambda x, y: np.floor(x)),
    "ceil": (lambda x, y: lax.ceil(x), lambda x, y: np.ceil(x)),
    "round to even": (lambda x, y: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN), lambda x, y: np.rint(x)),
    "round away": (
        lambda x, y: lax.round(x),
        lambda x, y: np.where(abs(x) % 1 == 0.5, x + x / abs(x) / 2, np.rint(x)),
    ),
    "is_finite": (lambda x, y: lax.is_finite(x), lambda x, y: np.isfinite(x)),
    "square": (lambda x, y: lax.integer_pow(x, 2), lambda x, y: x * x),
    "reciprocal": (lambda x, y: lax.integer_pow(x, -1), lambda x, y: 1 / x),
}


def all_of(ops):
    return lambda *args: [op(*args) for op in ops]


@pytest.mark.parametrize("dtype", [*INTEGERS, np.dtype(bool)], ids=str)
def test_integer_operations_agree_with_xla(dtype):
    ops, (x, y) = BOOL_OPS if dtype.kind == "b" else INTEGER_OPS, pairs(dtype)
    expected = jax.jit(all_of(ops.values()))(x, y)
    for machine in MACHINES:
        for name, *results in zip(ops, run(all_of(ops.values()), x, y, machine=machine), expected):
            assert_same(*results, name, x, y)


@on_each_machine
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_operations_are_correctly_rounded(dtype, machine):
    x, y = pairs(dtype)
    results = run(all_of([op for op, _ in FLOAT_OPS.values()]), x, y, machine=machine)
    for (name, (_, twin)), actual in zip(FLOAT_OPS.items(), results):
        expected = twin(x.astype(np.float64), y.astype(np.float64)).astype(actual.dtype)
        expected = np.where(is_subnormal(expected), actual, expected)
        assert_same(actual, expected, name, x, y, signed_zeros=name not in ("max", "min"))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_operations_on_the_bits_of_floats(dtype):
    x, y = pairs(dtype)
    word = np.dtype(f"uint{8 * dtype.itemsize}")
    bits, following = run(lambda x, y: [lax.bitcast_convert_type(x, word), lax.nextafter(x, y)], x, y)
    assert_same(bits.view(dtype), x, "bitcast")
    if dtype != ml_dtypes.float8_e4m3fn:  # which has no infinity to step to
        assert_same(following, np.where(x == y, y, np.nextafter(x, y)), "nextafter", x, y)


def test_reduce_precision_agrees_with_xla():
    x = np.concatenate(
        [pairs(np.dtype("float32"))[0], np.float32([65519, 65520, 2**-14, 2**-14 * 0.9999, 2**-15])]
    )
    ops = [
        functools.partial(lax.reduce_precision, exponent_bits=e, mantissa_bits=m)
        for e, m in ((5, 10), (8, 7), (4, 23))
    ]
    for actual, op in zip(run(all_of(ops), x), ops):
        assert_same(actual, op(x), op, x)


def converted(x, dtype):
    """NumPy's cast, but saturating, and rounding a float64 to a narrow float once."""
    if x.dtype in FLOATS and dtype in INTEGERS:
        info, wide = np.iinfo(dtype), np.nan_to_num(x.astype(np.float64))
        return np.array([min(max(int(v), info.min), info.max) for v in wide], dtype)
    if x.dtype == np.float64 and dtype in NARROW:
        info = ml_dtypes.finfo(dtype)
        spacing = np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1, info.minexp) - info.nmant)
        return (np.rint(x / spacing) * spacing).astype(dtype)
    return (x.astype(np.float32) if dtype in NARROW or x.dtype in NARROW else x).astype(dtype)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_conversions(source):
    parts = [edges(source), any_bits(source, 2000)]
    if source.name in ("float32", "float64"):
        for narrow in NARROW:  # ties, and their neighbours on each side
            below = any_bits(narrow, 300)
            ties = (below.astype(source) + np.nextafter(below, np.zeros_like(below)).astype(source)) / 2
            parts += [ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)]
        limits = np.array(
            [s * 2.0**n for n in (7, 8, 15, 16, 31, 32, 63, 64) for s in (1, -1)] + [464, 61440], source
        )
        parts += [limits, np.nextafter(limits, 0), np.nextafter(limits, np.inf)]
    x = np.concatenate(parts)
    x = x[~is_subnormal(x)]
    for machine in MACHINES:
        results = run(lambda x: [lax.convert_element_type(x, dtype) for dtype in DTYPES], x, machine=machine)
        for dtype, actual in zip(DTYPES, results):
            expected = converted(x, dtype)
            assert_same(actual, np.where(is_subnormal(expected), actual, expected), dtype, x)


def test_an_unsupported_primitive_is_named():
    with pytest.raises(UnsupportedError, match="`igamma_grad_a` on float32"):
        run(lambda x: [lax.igamma_grad_a(x, x)], np.ones(4, np.float32))


# Approximated functions


def lgamma(x):
    return mp.loggamma(x).real


def odd_root(x):
    return mp.sign(x) * mp.cbrt(abs(x))


UNIT, POSITIVE, REAL = (-1, 1), (0, np.inf), (-np.inf, np.inf)
FUNCTIONS = {  # the reference and its domain
    "exp": (mp.exp, (-800, 800)),
    "logistic": (lambda x: 1 / (1 + mp.exp(-x)), (-800, 800)),
    "exp2": (lambda x: 2**x, (-1100, 1100)),
    "expm1": (mp.expm1, (-800, 800)),
    "exp2m1": (lambda x: mp.powm1(2, x), (-1100, 1100)),
    "log": (mp.log, POSITIVE),
    "log2": (lambda x: mp.log(x, 2), POSITIVE),
    "log1p": (mp.log1p, (-1, np.inf)),
    "log2p1": (lambda x: mp.log1p(x) / mp.ln2, (-1, np.inf)),
    "pow": (mp.power, POSITIVE),
    "rsqrt": (lambda x: 1 / mp.sqrt(x), POSITIVE),
    "cbrt": (odd_root, REAL),
    **{
        name: (getattr(mp, name), REAL)
        for name in ("sin", "cos", "tan", "sinpi", "cospi", "atan", "atan2", "asinh")
    },
    "tanpi": (lambda x: mp.sinpi(x) / (mp.cospi(x) or mp.nan), REAL),
    **{name: (getattr(mp, name), UNIT) for name in ("asin", "acos", "atanh")},
    "asinpi": (lambda x: mp.asin(x) / mp.pi, UNIT),
    "acospi": (lambda x: mp.acos(x) / mp.pi, UNIT),
    "atanpi": (lambda x: mp.atan(x) / mp.pi, REAL),
    "atan2pi": (lambda y, x: mp.atan2(y, x) / mp.pi, REAL),
    **{name: (getattr(mp, name), (-800, 800)) for name in ("sinh", "cosh", "tanh", "erf", "erfc")},
    "acosh": (mp.acosh, (1, np.inf)),
    "erf_inv": (mp.erfinv, UNIT),
    "bessel_i0e": (lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), (-1e30, 1e30)),
    "bessel_i1e": (lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), (-1e30, 1e30)),
    "lgamma": (lgamma, (-1e6, np.inf)),
    "digamma": (mp.digamma, (-100, np.inf)),
}
BINARY = ("pow", "atan2", "atan2pi")
BOUNDS = {
    name: {"float32": float(single), "float64": float(double)}
    for names, single, double in re.findall(
        r"\| (`.*`) \| (\d+) \| (\d+) \|", (ROOT / "docs/numerics.md").read_text()
    )
    for name in re.findall(r"`(\w+)`", names)
}
AVAILABLE = [name for name in FUNCTIONS if hasattr(lax, name)]  # older JAX lacks a few


def samples(name, dtype, count, seed=0):
    rng, (low, high), info = np.random.default_rng(seed), FUNCTIONS[name][1], np.finfo(dtype)
    x = np.concatenate([
        any_bits(dtype, count, seed),
        *(rng.uniform(-size, size, count) for size in (1, 4, 12, 30, 1.05 * np.log(info.max))),
        rng.choice([-1, 1], count) * np.exp2(rng.uniform(-30, 50, count)),
        1 + rng.choice([-1, 1], count) * np.exp2(rng.uniform(-info.nmant, 0, count)),
        np.round(np.exp2(rng.uniform(0, 50, count))) * (np.pi / 2),
    ]).astype(dtype)  # fmt: skip
    x = x[(x > low) & (x < high)]
    if name in ("lgamma", "digamma"):
        x = x[(x > 0) | (x % 1 != 0)]
    if name == "pow":  # exponents that spread the results over the whole range
        return x[x != 1], (rng.uniform(-1, 1, len(x)) * np.log(info.max) / np.log(x))[x != 1].astype(dtype)
    return (x, rng.permutation(x)) if name in BINARY else (x,)


def worst_error(name, args, results):
    """In ulps, and where it is."""
    info, worst = np.finfo(results.dtype), (0.0, None)
    floor = 1 if name in ("lgamma", "digamma") else 0
    with mp.workprec(100):
        for *point, result in zip(*(x.tolist() for x in (*args, results))):
            true = FUNCTIONS[name][0](*map(mp.mpf, point))
            if mp.isnan(true) or (abs(true) < 2 * float(info.tiny) and abs(result) <= 2 * info.tiny):
                continue
            if np.isinf(result) and true / np.sign(result) > float(info.max):
                continue
            ulp = mp.ldexp(float(info.eps), mp.frexp(max(abs(true), floor, float(info.tiny)))[1] - 1)
            worst = max(
                worst,
                (np.inf if np.isnan(result) else float(abs(result - true) / ulp), point),
                key=lambda e: e[0],
            )
    return worst


@pytest.mark.parametrize("count", [40, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", AVAILABLE)
def test_errors_are_within_the_documented_bounds(name, dtype, count):
    args = samples(name, np.dtype(dtype), count)
    [results] = run(all_of([getattr(lax, name)]), *args)
    error, point = worst_error(name, args, results)
    assert error <= BOUNDS[name][dtype], point


ITERATED = {  # the reference, and its arguments from three positive numbers
    "igamma": (lambda a, x: mp.gammainc(a, 0, x, regularized=True), lambda a, b, c: (a, b)),
    "igammac": (lambda a, x: mp.gammainc(a, x, regularized=True), lambda a, b, c: (a, b)),
    "betainc": (
        lambda a, b, x: mp.betainc(a, b, 0, x, regularized=True),
        lambda a, b, c: (a, b, c / (1 + c)),
    ),
    "zeta": (lambda s, q: mp.zeta(s, q), lambda a, b, c: (1 + a, b)),
    "polygamma": (
        lambda n, x: mp.polygamma(int(n), x),
        lambda a, b, c: (np.floor(a) % 8, np.where(c < 1, b, -b)),
    ),
}


@pytest.mark.parametrize("count", [50, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ITERATED)
def test_iterated_functions(name, count):
    reference, arguments = ITERATED[name]
    args = arguments(*10 ** np.random.default_rng(0).uniform(-2, 2, (3, count)))
    with mp.workprec(800 if name == "zeta" else 100):  # mpmath's zeta has only absolute precision
        expected = [float(reference(*point)) for point in zip(*args)]
    for machine in MACHINES[:2]:
        [actual] = run(all_of([getattr(lax, name)]), *args, machine=machine)
        np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-300)


def test_iterated_functions_at_the_edges_of_their_domains():
    nan, inf = np.nan, np.inf
    cases = {  # the arguments, then the result
        lax.igamma: [
            (2, 0, 0),
            (0, 2, 1),
            (2, inf, 1),
            (inf, 2, 0),
            (0, 0, nan),
            (-1, 2, nan),
            (2, nan, nan),
        ],
        lax.igammac: [(2, 0, 1), (0, 0.5, 0), (2, inf, 0), (2, -1, nan), (inf, inf, nan), (1e30, 9e29, 1)],
        lax.betainc: [(2, 3, 0, 0), (2, 3, 1, 1), (2, 3, 1.5, nan), (2, 3, -1, nan), (-1, 3, 0.5, nan)],
        lax.zeta: [(1, 2, inf), (0.5, 2, nan), (2, 0, inf), (2.5, -0.5, nan), (2, inf, 0), (2, -1e30, nan)],
        lax.polygamma: [(-1, 2, nan), (0.5, 2, nan), (1, 0, inf), (1, nan, nan)],
    }
    for function, rows in cases.items():
        *args, expected = np.float32(rows).T
        assert_same(run(all_of([function]), *args)[0], expected, function, *args)


def every_function(x, y):
    return [getattr(lax, name)(*((x, y) if name in BINARY else (x,))) for name in AVAILABLE]


@pytest.mark.parametrize("dtype", [np.dtype("float32"), np.dtype("float64")], ids=str)
def test_edge_cases_agree_with_numpy_or_xla_on_every_machine(dtype):
    x, y = pairs(dtype, count=0)
    results = [run(every_function, x, y, machine=machine) for machine in MACHINES]
    for name, actual, *others in zip(AVAILABLE, *results):
        for other in others:
            assert_same(other, actual, name, x, y)
        twin = getattr(np, name, None) or getattr(lax, name)
        expected = np.asarray(
            twin(*(v.astype(np.float64) for v in ((x, y) if name in BINARY else (x,))))
        ).astype(dtype)
        if name == "digamma":  # older XLA gives NaN at the pole
            expected = np.where(x == 0, -1 / x, expected)
        close = np.isclose(actual, expected, rtol=1e-6, atol=1e-37) & (expected != 0) | is_subnormal(expected)
        rough_zero = name in ("lgamma", "bessel_i0e", "bessel_i1e", "logistic")  # XLA is not exact there
        close |= rough_zero & np.isclose(actual, expected, rtol=0, atol=1e-14)
        assert_same(actual, np.where(close, actual, expected), name, x, y)


@pytest.mark.parametrize("target", ["avx2", "neon"])
def test_no_code_calls_a_library(target):
    def everything(x, y, wide, i, j, *others):
        floats = [
            *every_function(x, y),
            *(op(x, y) for op, _ in FLOAT_OPS.values()),
            lax.sin(wide),
            wide**wide,
        ]
        casts = [lax.convert_element_type(v, t) for v, t in itertools.product((x, wide, j), DTYPES)]
        return [
            *floats,
            *casts,
            *(op(j, j) for op in INTEGER_OPS.values()),
            lax.div(i, i),
            *(v * v for v in others),
        ]

    target, dtypes = (
        get_target(target),
        map(np.dtype, ("float32", "float32", "float64", "int32", "int64", *NARROW)),
    )
    text, _ = elementwise_module(everything, list(dtypes), 16, target, target.lanes)
    called = re.findall(r"^\s+(?:callq?|bl)\s+(\S+)", machine_code.assembly(text, target), re.MULTILINE)
    assert called and all("internal" in name for name in called), set(called)


@pytest.mark.slow
def test_the_coefficients_are_what_the_fit_gives():
    assert "\n".join(fit_polynomials.source()) + "\n" == Path(coefficients.__file__).read_text()
