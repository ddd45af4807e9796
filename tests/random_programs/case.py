"""A generated program: its source, its inputs, and the judgement of what it gave."""

import contextlib
import dataclasses
import linecache
from unittest import mock

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

import jtile as jt
from jtile.lowering.cpu.machine import costs
from jtile.primitives.compat import cached_property
from random_programs import model, values

_DTYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "f8": ml_dtypes.float8_e5m2}
DTYPES = {**_DTYPES, "i32": np.int32, "i16": np.int16, "i8": np.int8, "u8": np.uint8, "bool": np.bool_}
DTYPES |= {"u16": np.uint16, "u32": np.uint32, "i64": np.int64, "u64": np.uint64, "f64": np.float64}
DTYPES = {name: np.dtype(dtype) for name, dtype in DTYPES.items()}
_NOISY_RUNS = (0, 1, 2, 5, 15, 45)  # added in turn, until the spread explains a result


def _constant(shape, dtype):
    return np.random.default_rng(0).integers(0, 5, shape).astype(dtype)


# What a generated program may use. `constant` makes an array for it to close over.
JTILE_NAMES = {**DTYPES, "jt": jt, "jnp": jnp, "last": int, "constant": _constant}
MODEL_NAMES = {**DTYPES, "jt": model, "jnp": np, "last": model.Last}
MODEL_NAMES["constant"] = lambda shape, dtype: values.whole(_constant(shape, dtype), dtype)


def as_model_value(argument, dtype):
    if isinstance(argument, jt.Packed):
        argument = values.plain_data(argument.data, argument.layout, dtype, argument.matrix)
    return int(argument) if dtype is None else values.whole(np.asarray(argument), dtype)


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int
    source: str
    parameters: dict  # by name: the dtype (`None` for a scalar), and a function that draws a value
    cost_model: dict  # attributes of the CPU's cost model
    x64: bool = False

    def _defined(self, names):
        scope, file = dict(names), f"<random program {self.seed}>"
        linecache.cache[file] = (len(self.source), None, self.source.splitlines(True), file)
        exec(compile(self.source, file, "exec"), scope)
        return scope["program"]

    @cached_property
    def function(self):
        """The program, for `jt.kernel`. It gives a flat tuple."""
        return self._defined(JTILE_NAMES)

    @cached_property
    def _model(self):
        return self._defined(MODEL_NAMES)

    def inputs(self, trial=0):
        rng, drawn = np.random.default_rng([self.seed, trial]), {}
        for name, (_, draw) in self.parameters.items():
            drawn[name] = draw(rng, drawn)
        return list(drawn.values())

    @contextlib.contextmanager
    def costs(self):
        """Applies to the kernels that are compiled inside."""
        initialise = costs.CpuModel.__init__

        def adjusted(instance):
            initialise(instance)
            vars(instance).update(self.cost_model)

        with mock.patch.object(costs.CpuModel, "__init__", adjusted), jax.enable_x64(self.x64):
            yield

    def _modelled(self, args, **arithmetic):
        with values.arithmetic(**arithmetic), jax.enable_x64(self.x64):
            operands = map(as_model_value, args, (dtype for dtype, _ in self.parameters.values()))
            results = self._model(*operands)
            tensors = [x if isinstance(x, values.Tensor) else values.whole(x, np.int32) for x in results]
            return [x.padded().astype(np.float64) for x in tensors], [x.dtype for x in tensors]

    def reference(self, *args):
        """The results with no rounding at all. Float arguments may be float64."""
        return self._modelled(args, rounds=False)[0]

    def verify(self, args, results):
        """Asserts that `results` lie within the spread that rounding errors give the model's."""
        expected, dtypes = self._modelled(args)
        results = [np.asarray(result) for result in jax.tree.leaves(results)]
        types = [(x.shape, dtype) for x, dtype in zip(expected, dtypes)]
        assert [(x.shape, x.dtype) for x in results] == types, f"the types should be {types}\n{self.source}"
        runs = [expected]
        for count in _NOISY_RUNS:
            runs += [self._modelled(args, noise=np.random.default_rng([count, n]))[0] for n in range(count)]
            if not any((wrong := _strays(x, np.array(seen))).any() for x, seen in zip(results, zip(*runs))):
                return
        index = next(n for n, pair in enumerate(zip(results, zip(*runs))) if _strays(*pair).any())
        place = tuple(np.argwhere(wrong)[0].tolist())
        scalars = {name: x for name, x in zip(self.parameters, args) if isinstance(x, int)}
        raise AssertionError(
            f"result {index} is wrong at {wrong.sum()} of {wrong.size} places: at {place}, "
            f"{results[index][place]} should be {expected[index][place]}, "
            f"with {scalars} and {self.cost_model}\n{self.source}"
        )


def _strays(result, runs):
    """Where `result` is not what the model gave in its `runs`, or near enough."""
    actual, runs = result.astype(np.float64), np.asarray(runs)
    finite = np.isfinite(runs)
    lo, hi = (
        end(runs, 0, where=finite, initial=start) for end, start in ((np.min, np.inf), (np.max, -np.inf))
    )
    with np.errstate(invalid="ignore"):
        slack = 2 * (hi - lo)
        if values.is_float(result.dtype):
            slack = slack + 4 * values.epsilon(result.dtype) * np.maximum(np.abs(hi), 1)
        near = (lo - slack <= actual) & (actual <= hi + slack)
    return ~(near | (runs == actual).any(0) | (np.isnan(runs).any(0) & np.isnan(actual)))
