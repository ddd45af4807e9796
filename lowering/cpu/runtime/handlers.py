"""The native functions that XLA calls to load a kernel, to run it and to free it.

None of them enters Python, so neither a signal nor the interpreter's shutdown can come between.
"""

from __future__ import annotations

import ctypes
import mmap
from ctypes import Structure, c_int64

from jtile.lowering.cpu.llvm import I8, I32, I64, PTR, VOID, Builder, Module, Value
from jtile.lowering.cpu.machine.target import ABILITIES, Target
from jtile.lowering.cpu.runtime import c, scheduler
from jtile.lowering.cpu.runtime import xla_ffi as ffi

ALIGNMENT = 64
ATTRIBUTES = ("code", "launch")  # XLA sorts them by name
HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14
_HEADER = mmap.PAGESIZE  # a kernel's mapping starts with its size, and the code follows on a page boundary
_C_FUNCTIONS = {
    "malloc": "ptr (i64)",
    "free": "void (ptr)",
    "mmap": "ptr (ptr, i64, i32, i32, i32, i64)",
    "mprotect": "i32 (ptr, i64, i32)",
    "munmap": "i32 (ptr, i64)",
    "madvise": "i32 (ptr, i64, i32)",
    "memcpy": "ptr (ptr, ptr, i64)",
    "sched_yield": "i32 ()",
    "sched_getcpu": "i32 ()",
}


class Launch(Structure):
    """The `launch` attribute. Scratch, if there is any, is the call's last result.

    `needs` is an `ability_mask`, and `tasks` and `tile` are places in the code. After these fields come
    the place among the buffers, and the bytes, of each large new result.
    """

    _fields_ = tuple((name, c_int64) for name in ("needs", "tasks", "tile", "workers", "scratch_bytes"))


def ability_mask(target: Target) -> int:
    return sum(1 << bit for bit, name in enumerate(ABILITIES) if name in target.abilities)


def runtime_module(host: Target) -> Module:
    """Defines `instantiate`, `execute` and `unload`, and `type_id`, where XLA puts its number for code."""
    module = Module(host)
    module.declarations["type_id"] = "@type_id = global i64 0"
    for name, signature in _C_FUNCTIONS.items():
        module.declarations[name] = "declare " + signature.replace(" ", f" @{name}", 1)
    scheduler.define_workers(module)
    for name, result, body in (
        ("instantiate", PTR, _instantiate),
        ("execute", PTR, _execute),
        ("unload", VOID, _unload),
    ):
        b = module.function(name, result, [PTR])
        b.ret(body(b, *b.args))
    return module


def _answer_metadata(b: Builder, frame: Value) -> None:
    """XLA first calls a handler just to ask what it is."""
    extension = c.get(b, frame, ffi.CallFrame.extension_start)
    with b.when(c.is_set(b, extension)):
        kind = c.get(b, extension, ffi.Metadata_Extension.type, I32)
        with b.when(b.compare("==", kind, ffi.METADATA_EXTENSION)):
            metadata = c.get(b, extension, ffi.Metadata_Extension.metadata)
            major, minor = (b.constant(I32, number) for number in ffi.API_VERSION)
            version, size = c.field(b, metadata, ffi.Metadata.api_version), ctypes.sizeof(ffi.Api_Version)
            c.fill(b, version, ffi.Api_Version, struct_size=size, major_version=major, minor_version=minor)
            c.fill(b, metadata, ffi.Metadata, state_type_id=b.load(I64, c.address(b, "@type_id")))
            b.ret(c.address(b, "null"))


def _attribute(b: Builder, frame: Value, name: str) -> Value:
    attributes = c.get(b, c.field(b, frame, ffi.CallFrame.attrs), ffi.Attrs.attrs)
    return b.load(PTR, b.offset(attributes, PTR, ATTRIBUTES.index(name)))


def _fail_if(b: Builder, frame: Value, condition: Value, why: str) -> None:
    message = c.address(b, b.module.data(f"jtile cannot load a kernel: {why}\0".encode()))
    with b.when(condition):
        code = b.constant(I32, ffi.FAILED_PRECONDITION)
        b.ret(c.call_xla(b, frame, "Error_Create", PTR, message=message, errc=code))


def _state_fields(b: Builder, frame: Value) -> dict[str, Value]:
    stage, context = b.constant(I32, ffi.INSTANTIATE), c.get(b, frame, ffi.CallFrame.ctx)
    return {"ctx": context, "stage": stage, "type_id": c.address(b, "@type_id")}


def _instantiate(b: Builder, frame: Value) -> Value:
    """Copies the code into a mapping of its own, which XLA hands to `unload` when the executable goes."""
    _answer_metadata(b, frame)
    count = c.get(b, c.field(b, frame, ffi.CallFrame.attrs), ffi.Attrs.size, I64)
    _fail_if(b, frame, b.compare("!=", count, len(ATTRIBUTES)), f"its attributes are not {ATTRIBUTES}")
    needs = c.get(b, c.get(b, _attribute(b, frame, "launch"), ffi.Array.data), Launch.needs, I64)
    for bit, name in enumerate(ABILITIES):
        if name not in b.target.abilities:
            why = (
                f"it was compiled for a machine with {name}, which this one lacks. Compile it on this "
                "machine, or with JTILE_CPU_TARGET set to a target that this machine has."
            )
            _fail_if(b, frame, b.compare("!=", needs & (1 << bit), 0), why)
    _fail_if(b, frame, b.compare("!=", needs >> len(ABILITIES), 0), "it is from a newer jtile; upgrade")

    code = _attribute(b, frame, "code")
    size = c.get(b, code, ffi.ByteSpan.len, I64)
    modes = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1
    memory = b.call(
        "mmap", PTR, c.address(b, "null"), size + _HEADER, *(b.constant(I32, n) for n in modes), b.value(0)
    )
    _fail_if(
        b, frame, b.compare("==", b.cast("ptrtoint", memory, I64), -1), "there is no memory for its code"
    )
    b.store(size + _HEADER, memory)
    b.call("memcpy", PTR, b.offset(memory, I8, _HEADER), c.get(b, code, ffi.ByteSpan.ptr), size)
    refused = b.call(
        "mprotect", I32, memory, size + _HEADER, b.constant(I32, mmap.PROT_READ | mmap.PROT_EXEC)
    )
    with b.when(b.compare("!=", refused, 0)):
        _unload(b, memory)
    _fail_if(b, frame, b.compare("!=", refused, 0), "the system does not let its code be executed")
    return c.call_xla(b, frame, "State_Set", PTR, state=memory, **_state_fields(b, frame))


def _unload(b: Builder, memory: Value) -> None:
    b.call("munmap", I32, memory, b.load(I64, memory))


def _execute(b: Builder, frame: Value) -> Value:
    _answer_metadata(b, frame)
    state = b.local(ctypes.sizeof(ffi.State_Get_Args))
    error = c.call_xla(b, frame, "State_Get", PTR, state, **_state_fields(b, frame))
    with b.when(c.is_set(b, error)):
        b.ret(error)
    code = b.offset(c.get(b, state, ffi.State_Get_Args.state), I8, _HEADER)
    numbers = _attribute(b, frame, "launch")
    launch = c.get(b, numbers, ffi.Array.data)
    tasks, tile, workers, scratch_bytes = (
        c.get(b, launch, field, I64)
        for field in (Launch.tasks, Launch.tile, Launch.workers, Launch.scratch_bytes)
    )
    buffers, last_buffer = _data_pointers(b, frame)
    scratch = b.offset(last_buffer, I8, -b.cast("ptrtoint", last_buffer, I64) & (ALIGNMENT - 1))
    if b.target.system == "linux":
        _ask_for_huge_pages(b, buffers, launch, c.get(b, numbers, ffi.Array.size, I64))
    count = c.call(b, b.offset(code, I8, tasks), I64, buffers)
    scheduler.run_tasks(b, frame, b.offset(code, I8, tile), count, buffers, scratch, scratch_bytes, workers)
    return c.address(b, "null")


def _ask_for_huge_pages(b: Builder, buffers: Value, launch: Value, length: Value) -> None:
    """A large result is often memory new to the process, whose page faults cost far more than writing it."""
    fields = len(Launch._fields_)

    def advise(result: Value) -> None:
        place, size = (b.load(I64, b.offset(launch, I64, result * 2 + fields + n)) for n in range(2))
        start = b.load(PTR, b.offset(buffers, PTR, place))
        skipped = -b.cast("ptrtoint", start, I64) & (HUGE_PAGE - 1)
        pages = b.offset(start, I8, skipped), (size - skipped) & -HUGE_PAGE
        b.call("madvise", I32, *pages, b.constant(I32, _MADV_HUGEPAGE))

    b.loop(0, (length - fields) // 2, advise)


def _data_pointers(b: Builder, frame: Value) -> tuple[Value, Value]:
    """An array of the operands' and results' addresses, and the last of them."""
    args, rets = c.field(b, frame, ffi.CallFrame.args), c.field(b, frame, ffi.CallFrame.rets)
    operands, results = c.get(b, args, ffi.Args.size, I64), c.get(b, rets, ffi.Rets.size, I64)
    pointers = b.emit(PTR, f"alloca ptr, {operands + results}")

    def copy(buffers: Value, count: Value, destination: Value) -> None:
        def copy_one(i: Value) -> None:
            buffer = b.load(PTR, b.offset(buffers, PTR, i))
            b.store(c.get(b, buffer, ffi.Buffer.data), b.offset(destination, PTR, i))

        b.loop(0, count, copy_one)

    copy(c.get(b, args, ffi.Args.args), operands, pointers)
    copy(c.get(b, rets, ffi.Rets.rets), results, b.offset(pointers, PTR, operands))
    return pointers, b.load(PTR, b.offset(pointers, PTR, operands + results - 1))
