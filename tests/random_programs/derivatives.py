"""Transforms a generated program, and judges the result by finite differences of the model in float64."""

import contextlib
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jtile as jt
from jtile.lowering.transforms.reverse import tape
from random_programs import model
from random_programs.generator import generate

BATCH = 3
STEP = 1e-5
TOLERANCE = 2e-3


def stacked(elements):
    return jax.tree.map(lambda *xs: np.stack(xs), *elements)


def some_batched(case):
    """Arguments for each element of a batch, of which some are shared, and the axes that say which."""
    rng, trials = np.random.default_rng(case.seed), [case.inputs(trial) for trial in range(BATCH)]
    mapped = rng.random(len(trials[0])) < 0.6
    mapped[rng.integers(len(mapped))] = True
    elements = [
        [own if flag else first for own, first, flag in zip(one, trials[0], mapped)] for one in trials
    ]
    args = [stacked(xs) if flag else xs[0] for xs, flag in zip(zip(*elements), mapped)]
    return elements, args, [0 if flag else None for flag in mapped]


def examine_vmap(seed, backend):
    case = generate(seed)
    if case.parameters:
        elements, args, axes = some_batched(case)
        with case.costs():
            results = jax.jit(jax.vmap(jt.kernel(case.function, backend=backend), axes))(*args)
        for index, element in enumerate(elements):
            case.verify(element, [np.asarray(result)[index] for result in results])


class Problem:
    """A function of some arguments, with its reference, as a function of its float leaves alone."""

    def __init__(self, function, reference, args, seed):
        self.leaves, self.tree = jax.tree.flatten(list(args))
        self.places = [n for n, x in enumerate(self.leaves) if getattr(x, "dtype", None) == np.float32]
        self.point = [np.asarray(self.leaves[place]) for place in self.places]
        self.function, self.reference, self.rng = function, reference, np.random.default_rng(seed)

    def _arguments(self, floats, leaves):
        return jax.tree.unflatten(
            self.tree, list((dict(enumerate(leaves)) | dict(zip(self.places, floats))).values())
        )

    def evaluate(self, transform, *extra):
        """Runs `transform(function, point, *extra)`, with every length known only at run time."""

        def run(leaves, *extra):
            def of_floats(floats):
                return list(self.function(*self._arguments(floats, leaves)))

            return transform(of_floats, [leaves[place] for place in self.places], *extra)

        return jax.tree.map(lambda x: np.asarray(x, np.float64), jax.jit(run)(self.leaves, *extra))

    def like(self, arrays):
        return [self.rng.uniform(-1, 1, x.shape).astype(np.float32) for x in arrays]

    def difference(self, directions, step, shift=0):
        """A central difference along each direction, taken `shift` steps along them from the point."""
        terms = []
        for signs in itertools.product((1, -1), repeat=len(directions)):
            moved = [
                x + sum((sign + shift) * step * v[n].astype(np.float64) for sign, v in zip(signs, directions))
                for n, x in enumerate(self.point)
            ]
            results = self.reference(*self._arguments(moved, self.leaves))
            terms.append([np.prod(signs) * y / (2 * step) ** len(signs) for y in results])
        return [sum(parts) for parts in zip(*terms)]

    def expected(self, *directions):
        """The derivative of each result, and where it is smooth and tame enough to be trusted."""
        step = STEP * 10 ** (len(directions) - 1)
        with np.errstate(all="ignore"):
            middle, *sides = (self.difference(directions, step, shift) for shift in (0, -1, 1))
            trusted = [
                (np.abs(y) < 1e3) & (np.abs(a - y) + np.abs(b - y) < TOLERANCE * (1 + np.abs(y)))
                for y, a, b in zip(middle, *sides)
            ]
        return [np.where(mask, y, 0) for y, mask in zip(middle, trusted)], trusted

    def weights(self, expected, trusted):
        return [w * mask for w, mask in zip(self.like(expected), trusted)]


def dot(xs, ys):
    return sum(jnp.vdot(x, y) for x, y in zip(xs, ys))


def along(direction, function):
    return lambda x: jax.jvp(function, (x,), (direction,))[1]


def pulled(weights, function):
    return lambda x: jax.vjp(function, x)[1](weights)[0]


def compare_tangents(actual, expected, trusted):
    for n, (x, y, mask) in enumerate(zip(actual, expected, trusted)):
        wrong = mask & ~(np.abs(x - y) <= TOLERANCE * (1 + np.abs(y).max(initial=0)))
        assert not wrong.any(), f"tangent {n} is {x[wrong][:4]} where it should be {y[wrong][:4]}"


def compare_products(gradient, direction, weights, expected):
    ours, theirs = (
        np.concatenate([[0], *((x * y).ravel() for x, y in zip(*pair))])
        for pair in ((gradient, direction), (weights, expected))
    )
    room = TOLERANCE * (0.1 + np.linalg.norm(theirs))
    assert abs(ours.sum() - theirs.sum()) <= room, f"the gradient gives {ours.sum()}, not {theirs.sum()}"


def check_jvp(problem):
    v = problem.like(problem.point)
    compare_tangents(problem.evaluate(lambda f, x, v: along(v, f)(x), v), *problem.expected(v))


def check_grad(problem):
    expected, trusted = problem.expected(v := problem.like(problem.point))
    weights = problem.weights(expected, trusted)
    compare_products(problem.evaluate(lambda f, x, w: pulled(w, f)(x), weights), v, weights, expected)


def second_order(transform):
    """Checks `transform(f, x, weights, u)`, which is the Hessian of `dot(weights, f(x))` times `u`."""

    def check(problem):
        u, v = problem.like(problem.point), problem.like(problem.point)
        expected, trusted = problem.expected(u, v)
        weights = problem.weights(expected, trusted)
        compare_products(problem.evaluate(transform, weights, u), v, weights, expected)

    return check


def plain(case, kernel):
    return Problem(kernel, case.reference, case.inputs(), case.seed)


def batched(case, kernel):
    _, args, axes = some_batched(case)

    def reference(*args):
        def element(index):
            return [x if axis is None else jax.tree.map(lambda x: x[index], x) for x, axis in zip(args, axes)]

        return stacked([case.reference(*element(index)) for index in range(BATCH)])

    return Problem(jax.vmap(kernel, axes), reference, args, case.seed)


def check_vmap_of_grad(problem):
    expected, trusted = problem.expected(v := problem.like(problem.point))
    weights = [problem.weights(expected, trusted) for _ in range(BATCH)]
    gradients = problem.evaluate(lambda f, x, ws: jax.vmap(lambda w: pulled(w, f)(x))(ws), stacked(weights))
    for index, one in enumerate(weights):
        compare_products([x[index] for x in gradients], v, one, expected)


DERIVATIVES = {
    "jvp": (plain, check_jvp),
    "grad": (plain, check_grad),
    "jvp-vmap": (batched, check_jvp),
    "grad-vmap": (batched, check_grad),
    "vmap-grad": (plain, check_vmap_of_grad),
    "jvp-grad": (plain, second_order(lambda f, x, w, u: along(u, pulled(w, f))(x))),
    "grad-jvp": (plain, second_order(lambda f, x, w, u: pulled(w, along(u, f))(x))),
    "grad-grad": (plain, second_order(lambda f, x, w, u: pulled(u, pulled(w, f))(x))),
}
TRANSFORMS = ("vmap", *DERIVATIVES)


def multiplies_nan(problem):
    """A NaN or infinity inside the box of a matrix product reaches its gradient, as it does in JAX."""
    with mock.patch.object(model, "_product", wraps=model._product) as product:
        problem.difference([], STEP)
    return not all(np.isfinite(x).all() for call in product.call_args_list for x in call.args[1:3])


def examine_transform(seed, transform, backend="cpu"):
    if transform == "vmap":
        return examine_vmap(seed, backend)
    case, (pose, check) = generate(seed, smooth=True), DERIVATIVES[transform]
    if not case.parameters or not (problem := pose(case, jt.kernel(case.function, backend=backend))).point:
        return
    if multiplies_nan(problem):
        return
    short_tapes = mock.patch.multiple(tape, TAPE_BYTES=1, LEAST_SPAN=1)
    with case.costs(), short_tapes if seed % 4 == 0 else contextlib.nullcontext():
        try:
            check(problem)
        except Exception as error:
            error.add_note(case.source)
            raise
