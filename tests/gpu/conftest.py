import faulthandler
import sys

import pytest
from gpu.checks import three_checks

from jtile.lowering.gpu.support import obstacle

TIME_OUT = 600  # seconds


@pytest.fixture(autouse=True)
def usable():
    """A deadlock in the interpreter hangs outside Python, so a test that runs too long ends its process."""
    if reason := obstacle():
        pytest.skip(reason)
    faulthandler.dump_traceback_later(TIME_OUT, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture
def backend():
    """Here the tests of the other back ends run on this one."""
    with three_checks():
        yield "gpu"
