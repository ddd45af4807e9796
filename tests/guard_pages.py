"""Runs native kernels on buffers that lie against inaccessible pages, so that a stray access is a crash.

Under `guarded()` each custom call runs twice, with every operand, result and the scratch first starting at
a guard page and then ending at one. Operands are read-only, and the rest starts out as NaNs.
`pytest -p guard_pages` does the same for any tests.
"""

import contextlib
import ctypes
import math
import mmap
import traceback
from ctypes import CFUNCTYPE, POINTER, c_int64, c_void_p
from unittest import mock

import jax

from jtile.lowering.cpu.runtime import custom_call, xla_ffi
from jtile.lowering.cpu.runtime.handlers import ATTRIBUTES, Launch

GUARD = 1 << 26  # wide, to catch an access that is many rows off
WIDTHS = {3: 2, 7: 2, 10: 2, 16: 2, 4: 4, 8: 4, 11: 4, 5: 8, 9: 8, 12: 8}  # by XLA_FFI_DataType; others are 1
libc = ctypes.CDLL(None)
libc.mprotect.argtypes = c_void_p, ctypes.c_size_t, ctypes.c_int
calls = []  # a hash of each kernel that has run here


class Buffer(xla_ffi.Buffer):
    _fields_ = (("rank", c_int64), ("dims", POINTER(c_int64)))

    @property
    def size(self):
        return math.prod(self.dims[: self.rank]) * WIDTHS.get(self.dtype, 1)


class Fenced:
    """`size` bytes at `address`, next to a guard. They are a copy of `source`, if there is one."""

    def __init__(self, size, at_end, source=None, writable=True):
        pages = size + -size % mmap.PAGESIZE
        self.mapping = mmap.mmap(-1, pages + 2 * GUARD, flags=mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.mapping)) + GUARD
        self.address = start + (pages - size if at_end else 0)
        ctypes.memset(start, 0xFF, pages)
        if source:
            ctypes.memmove(self.address, source, size)
        assert libc.mprotect(start - GUARD, pages + 2 * GUARD, 0) == 0
        assert libc.mprotect(start, pages, mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)) == 0


def buffers(pointers, count):
    return [pointer.contents for pointer in ctypes.cast(pointers, POINTER(POINTER(Buffer)))[:count]]


def run(frame):
    attribute = xla_ffi.Array.from_address(frame.attrs.attrs[ATTRIBUTES.index("launch")])
    launch = ctypes.cast(attribute.data, POINTER(Launch)).contents
    code = xla_ffi.ByteSpan.from_address(frame.attrs.attrs[ATTRIBUTES.index("code")])
    loaded = Fenced(code.len, at_end=False, source=code.ptr)
    assert libc.mprotect(loaded.address, code.len, mmap.PROT_READ | mmap.PROT_EXEC) == 0
    tasks = CFUNCTYPE(c_int64, c_void_p)(loaded.address + launch.tasks)
    tile = CFUNCTYPE(None, c_void_p, c_void_p, c_int64)(loaded.address + launch.tile)
    operands = [(x.data, x.size) for x in buffers(frame.args.args, frame.args.size)]
    results = [
        (x.data, x.size) for x in buffers(frame.rets.rets, frame.rets.size - bool(launch.scratch_bytes))
    ]
    for at_end in (False, True):
        fenced = {
            place: Fenced(place[1], at_end, place[0] if place in operands else None, place in results)
            for place in {*operands, *results}
        }
        scratch = Fenced(launch.scratch_bytes, at_end)
        addresses = [fenced[place].address for place in (*operands, *results)]
        pointers = (c_void_p * len(addresses))(*addresses)
        for task in range(tasks(pointers))[:: -1 if at_end else 1]:  # their order must not matter
            tile(pointers, scratch.address, task)
    for data, size in results:
        ctypes.memmove(data, fenced[data, size].address, size)
    calls.append(hash(ctypes.string_at(code.ptr, code.len)))


@CFUNCTYPE(c_void_p, POINTER(xla_ffi.CallFrame))
def execute(pointer):
    frame = pointer.contents
    if frame.extension_start:  # XLA asks for metadata
        version = xla_ffi.Api_Version(ctypes.sizeof(xla_ffi.Api_Version), None, *xla_ffi.API_VERSION)
        frame.extension_start.contents.metadata.contents.api_version = version
        return None
    try:
        run(frame)
    except BaseException:
        size, message = ctypes.sizeof(xla_ffi.Error_Create_Args), traceback.format_exc().encode()
        create = CFUNCTYPE(c_void_p, POINTER(xla_ffi.Error_Create_Args))(frame.api.contents.Error_Create)
        return create(xla_ffi.Error_Create_Args(size, None, message, xla_ffi.FAILED_PRECONDITION))


jax.ffi.register_ffi_target("guarded", jax.ffi.pycapsule(ctypes.cast(execute, c_void_p)), platform="cpu")


@contextlib.contextmanager
def guarded():
    """Applies to the kernels that are first compiled inside."""
    with mock.patch.object(custom_call, "FFI_TARGET", "guarded"):
        yield


def pytest_configure():
    custom_call.FFI_TARGET = "guarded"
