import functools

import pytest

import jtile as jt

BACKENDS = ("cpu", "interpret", "xla")


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def kernel(backend):
    """`jt.kernel`, on each back end in turn."""
    return functools.partial(jt.kernel, backend=backend)


@pytest.fixture
def two_workers(monkeypatch):
    """For tests that name a plan or its scratch, which follow the number of workers."""
    monkeypatch.setenv("JTILE_NUM_THREADS", "2")
