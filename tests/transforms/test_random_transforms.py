"""A short, fixed share of the search that `make fuzz ARGS="--ways grad vmap ..."` runs long."""

import jax
import pytest
from random_programs import derivatives
from random_programs.derivatives import TRANSFORMS, examine_transform

import jtile as jt


@pytest.mark.parametrize("seed", range(18))
def test_a_transformed_random_program(seed):
    examine_transform(seed, TRANSFORMS[seed % len(TRANSFORMS)], ("cpu", "xla")[seed % 2])


@pytest.mark.parametrize("transform", ["jvp", "grad", "grad-grad"])
def test_the_reference_notices_a_wrong_derivative(transform):
    def halved(x):
        return [jt.exp((x + jt.stop_gradient(x)) / 2)]

    point = [jax.numpy.linspace(0, 1, 8)]
    problem = derivatives.Problem(jt.kernel(halved), lambda x: [2.718281828459045**x], point, seed=0)
    with pytest.raises(AssertionError):
        derivatives.DERIVATIVES[transform][1](problem)
