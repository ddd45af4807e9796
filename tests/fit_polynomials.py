"""Derives the constants of the CPU back end's mathematical functions.

python tests/fit_polynomials.py > lowering/cpu/vector_math/coefficients.py
"""

import itertools
import textwrap
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np

TWO_OVER_PI_BITS = 1216


class Fit(NamedTuple):
    """A polynomial in `x - center`, within `ulps` of `function` once its error is multiplied by `weight`."""

    function: Any
    low: Any
    high: Any
    weight: Any = None  # what turns the polynomial's error into the result's relative error
    center: float = 0
    ulps: float = 0.4


def odd_rest(function):
    """g with function(x) = x + x³ g(x²)."""
    return lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def erf_inv_ratio(w):
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def scaled_erfc(t):
    x = 3 * (1 + t) / (1 - t)
    return mp.erfc(x) * mp.exp(x * x) * (x + 3)


def lgamma_rest(u):
    z = 1 / mp.sqrt(u)
    return z * (mp.loggamma(z) - (z - 0.5) * mp.log(z) + z - mp.log(2 * mp.pi) / 2)


def digamma_rest(u):
    z = 1 / mp.sqrt(u)
    return (mp.log(z) - 0.5 / z - mp.digamma(z)) / u


def scaled_bessel(order, x):
    return mp.besseli(order, x) * mp.exp(-x)


def fits(bits):
    single, octave, eighth_turn_squared = bits == 32, 0.34662, 0.83**2  # with room for a misrounded quotient
    common = {
        "exp": Fit(
            lambda r: mp.expm1(r) / r,
            -octave,
            octave,
            lambda r: abs(r) / mp.exp(r),
            ulps=2 if single else 0.4,
        ),
        "expm1": Fit(lambda r: (mp.expm1(r) - r) / r**2, -octave, octave, abs),
        "log": Fit(lambda f: (mp.log1p(f) - f) / f**2, mp.sqrt(0.5) - 1, mp.sqrt(2) - 1, abs, ulps=0.6),
        "sinh": Fit(odd_rest(mp.sinh), 0, 1, abs),
        "sin": Fit(odd_rest(mp.sin), 0, eighth_turn_squared, abs),
        "cos": Fit(lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, 0, eighth_turn_squared, abs),
        "atan": Fit(odd_rest(mp.atan), 0, 1, abs),
        "erf": Fit(lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, 0, 1, lambda z: 1, ulps=0.6),
        "log_erfc": Fit(
            lambda x: mp.log(mp.erfc(x)),
            1,
            4 if single else 6,
            lambda x: mp.erfc(x) + 2.0 ** (-20 if single else -49),
            center=1,
        ),
        "erfc": Fit(scaled_erfc, -1, 0.52 if single else 0.8),
        "erf_inv": Fit(erf_inv_ratio, 0, 5, center=2),
        "erf_inv_tail": Fit(
            lambda s: erf_inv_ratio(s * s), mp.sqrt(5), 4 if single else 6.01, center=3 if single else 4
        ),
        "i0e": Fit(lambda x: scaled_bessel(0, x), 0, 8, center=5),
        "i0e_tail": Fit(lambda u: scaled_bessel(0, 1 / u) / mp.sqrt(u), 0, 1 / 8, center=1 / 16),
        "i1e": Fit(lambda x: scaled_bessel(1, x) / x, 0, 8, center=5),
        "i1e_tail": Fit(lambda u: scaled_bessel(1, 1 / u) / mp.sqrt(u), 0, 1 / 8, center=1 / 16),
    }
    double_only = {
        "atanh": Fit(
            lambda z: (odd_rest(mp.atanh)(z) - mp.mpf(1) / 3) / z, 0, 0.0295, lambda z: z * z, ulps=2**-11
        ),
        "lgamma": Fit(lgamma_rest, 0, 1 / 64, mp.sqrt),
        "digamma": Fit(digamma_rest, 0, 1 / 64, abs),
    }
    return common if single else common | double_only


def remez(xs, ys, weights, terms, tolerance):
    """Coefficients whose weighted error on the grid is within `tolerance`, or None if there are none."""
    nodes = [round((i + 0.7) / (terms + 0.9) * (len(xs) - 1)) for i in range(terms + 1)]
    for _ in range(30):
        rows = [[*(xs[i] ** k for k in range(terms)), (-1) ** n / weights[i]] for n, i in enumerate(nodes)]
        *coefficients, level = mp.lu_solve(rows, [ys[i] for i in nodes])
        if abs(level) > tolerance:  # no polynomial does better than the levelled error
            return None
        errors = [w * (mp.polyval(coefficients[::-1], x) - y) for x, y, w in zip(xs, ys, weights)]
        if max(map(abs, errors)) < 1.02 * abs(level):
            return coefficients
        runs = itertools.groupby(range(len(xs)), key=lambda i: errors[i] > 0)
        nodes = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
        while len(nodes) > terms + 1:
            nodes.pop(0 if abs(errors[nodes[0]]) < abs(errors[nodes[-1]]) else -1)
    raise ArithmeticError("the exchange did not settle")


def shortest_polynomial(fit, bits, points=400):
    middle, radius = (mp.mpf(fit.low) + fit.high) / 2, (mp.mpf(fit.high) - fit.low) / 2
    xs = [middle - radius * mp.cospi((i + mp.mpf(0.5)) / points) for i in range(points)]
    ys = [fit.function(x) for x in xs]
    weights = [fit.weight(x) if fit.weight else 1 / abs(y) for x, y in zip(xs, ys)]
    tolerance = fit.ulps * float(np.finfo(f"float{bits}").eps) / 2
    centered = [x - fit.center for x in xs]
    return next(filter(None, (remez(centered, ys, weights, n, tolerance) for n in itertools.count(2))))


def rounded(x, bits):
    return np.dtype(f"float{bits}").type(float(x))


def as_sum(x, terms):
    """For each float type, `terms` floats that add up to `x`."""
    sums = {32: [], 64: []}
    for bits, parts in sums.items():
        for _ in range(terms):
            parts.append(float(rounded(x - mp.fsum(parts), bits)))
    return "{\n" + "".join(f"    {bits}: {tuple(parts)},\n" for bits, parts in sums.items()) + "}"


def indented(text, spaces):
    return textwrap.indent(textwrap.fill(text, 108 - spaces), " " * spaces)


def source():
    with mp.workprec(TWO_OVER_PI_BITS + 64):
        digits = textwrap.wrap(f"{int(mp.ldexp(2 / mp.pi, TWO_OVER_PI_BITS)):x}", 76)
    yield '"""Written by tests/fit_polynomials.py, which says what each polynomial stands for."""\n'
    yield "# fmt: off"
    yield f"TWO_OVER_PI_BITS = {TWO_OVER_PI_BITS}"
    yield "TWO_OVER_PI = int(\n" + "\n".join(f'    "{line}"' for line in digits) + ",\n    16,\n)"
    with mp.workprec(300):
        yield f"LN2 = {as_sum(mp.log(2), 2)}"
        yield f"HALF_PI = {as_sum(mp.pi / 2, 3)}\n"
        yield "# (name, bits): (center, coefficients from the constant up)"
        yield "POLYNOMIALS: dict[tuple[str, int], tuple[float, tuple[float, ...]]] = {"
        for bits in (32, 64):
            for name, fit in fits(bits).items():
                numbers = " ".join(f"{rounded(c, bits)!s}," for c in shortest_polynomial(fit, bits))
                yield f'    ("{name}", {bits}): ({fit.center}, (\n{indented(numbers, 8)}\n    )),'
    yield "}"


if __name__ == "__main__":
    print(*source(), sep="\n")
