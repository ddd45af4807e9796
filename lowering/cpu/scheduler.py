"""The native handler that XLA calls to run a kernel. It shares the kernel's tasks with XLA's thread pool.

A helper thread may start late, even after the call has returned. So the job lives on the heap with a
reference count, a thread touches the call's buffers only after it has claimed a task, and the caller works
too and waits for tasks, never for helpers.

The tasks are cut into one range per worker. A core starts on the same range every time, so it finds the
data that it last touched in its own cache, and then helps with the others' ranges.
"""

from __future__ import annotations

import ctypes
from ctypes import Structure, c_int64, c_void_p
from typing import Any

from jtile.lowering.cpu import xla_ffi as ffi
from jtile.lowering.cpu.llvm import I8, I32, I64, PTR, VOID, Builder, Int, Module, Operand, Type, Value
from jtile.lowering.cpu.target import Target

ALIGNMENT = 64
ATTRIBUTES = ("code", "launch", "needs")  # XLA sorts them by name
_BUCKETS = 1024
_CLAIMS_PER_RANGE = 8  # a claim takes this fraction of what is left of a range
_CURSOR_BYTES = 128  # each range's cursor has cache lines of its own, after the job
_SPINS_BEFORE_YIELD = 20_000
HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14


class Kernel(Structure):
    """Loaded code: a node in a hash table that only grows."""

    _fields_ = (("key", c_int64), ("tasks", c_void_p), ("tile", c_void_p), ("next", c_void_p))


class Launch(Structure):
    """The `launch` attribute. Scratch, if there is any, is the call's last result.

    After these fields come the place among the buffers, and the bytes, of each large new result.
    """

    _fields_ = (("key", c_int64), ("workers", c_int64), ("scratch_bytes", c_int64))


class _Job(Structure):
    _fields_ = tuple(
        (name, c_int64)
        for name in (
            *("finished", "references", "started_helpers"),  # these change, atomically
            *("count", "workers", "tile", "buffers", "scratch", "scratch_bytes"),
        )
    )


def scheduler_module(target: Target) -> Module:
    """Defines `execute(frame)`, `publish(kernel)`, and `describe`, where to store the metadata handler."""
    module = Module(target)
    module.declarations.update(
        kernels=f"@kernels = internal global [{_BUCKETS} x ptr] zeroinitializer",
        describe="@describe = global ptr null",
        malloc="declare ptr @malloc(i64)",
        madvise="declare i32 @madvise(ptr, i64, i32)",
        free="declare void @free(ptr)",
        sched_yield="declare i32 @sched_yield()",
        sched_getcpu="declare i32 @sched_getcpu()",
    )
    for name, result, parameters, body in (
        ("publish", VOID, [PTR], _publish),
        ("work", I64, [PTR, I64], _work),
        ("help", VOID, [PTR], _help),
        ("execute", PTR, [PTR], _execute),
    ):
        b = module.function(name, result, parameters)
        b.ret(body(b, *b.args))
    return module


def _execute(b: Builder, frame: Value) -> Value:
    null = Value(PTR, "null", b)
    extension = _get(b, frame, ffi.CallFrame.extension_start)
    with b.when(b.compare("ne", extension, null)):
        kind = _get(b, extension, ffi.Metadata_Extension.type, I32)
        with b.when(b.compare("==", kind, ffi.METADATA_EXTENSION)):
            b.ret(_call(b, b.load(PTR, Value(PTR, "@describe", b)), PTR, frame))

    attributes = _get(b, _field(b, frame, ffi.CallFrame.attrs), ffi.Attrs.attrs)
    numbers = b.load(PTR, b.offset(attributes, PTR, ATTRIBUTES.index("launch")))
    launch = _get(b, numbers, ffi.Array.data)
    kernel = _find(b, _get(b, launch, Launch.key, I64))
    buffers, last_buffer = _data_pointers(b, frame)
    scratch = b.offset(last_buffer, I8, -b.cast("ptrtoint", last_buffer, I64) & (ALIGNMENT - 1))
    if "linux" in b.target.triple:
        _ask_for_huge_pages(b, buffers, launch, _get(b, numbers, ffi.Array.size, I64))
    tile = _get(b, kernel, Kernel.tile)
    count = _call(b, _get(b, kernel, Kernel.tasks), I64, buffers)
    wanted = b.value(b.minimum(count, _get(b, launch, Launch.workers, I64)))
    [workers] = b.branch(
        b.compare(">", wanted, 1), lambda: [b.minimum(wanted, _threads(b, frame))], lambda: [1]
    )

    def alone() -> None:
        b.loop(0, count, lambda task: _run_task(b, tile, buffers, scratch, task))

    def together() -> None:
        job = b.call("malloc", PTR, b.value((workers + 1) * _CURSOR_BYTES))
        b.loop(0, workers, lambda part: b.store(b.value(part * count // workers), _cursor(b, job, part)))
        _fill(b, job, _Job, finished=0, references=workers, started_helpers=0, count=count)
        _fill(b, job, _Job, workers=workers, tile=tile, buffers=buffers)
        _fill(b, job, _Job, scratch=scratch, scratch_bytes=_get(b, launch, Launch.scratch_bytes, I64))
        b.loop(1, workers, lambda _: _schedule_helper(b, frame, job))
        _wait(b, job, count - b.call("work", I64, job, b.value(0)))
        _release(b, job)

    b.branch(b.compare(">", workers, 1), together, alone)
    return null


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


def _work(b: Builder, job: Value, worker: Value) -> Value:
    """Runs tasks until none is left, and counts them. Claims shrink as a range ends, to finish evenly."""
    count, workers = _get(b, job, _Job.count, I64), _get(b, job, _Job.workers, I64)
    tile, buffers = _get(b, job, _Job.tile), _get(b, job, _Job.buffers)
    scratch = b.offset(_get(b, job, _Job.scratch), I8, worker * _get(b, job, _Job.scratch_bytes, I64))
    home = b.cast("zext", b.call("sched_getcpu", I32), I64) if "linux" in b.target.triple else worker

    def drain(turn: Value, done_before: Value) -> list[Operand]:
        part = (home + turn) % workers
        cursor, end = _cursor(b, job, part), (part + 1) * count // workers

        def claim(position: Operand) -> list[Operand]:
            size = b.maximum((end - position) // _CLAIMS_PER_RANGE, 1)
            start = _atomic_add(b, cursor, size, "monotonic")
            return [start, b.minimum(start + size, end)]

        def run(start: Value, stop: Value, done: Value) -> list[Operand]:
            b.loop(start, stop, lambda task: _run_task(b, tile, buffers, scratch, task))
            return [*claim(stop), done + stop - start]

        first = claim(b.emit(I64, f"load atomic i64, {cursor} monotonic, align 8"))
        return [b.while_loop(lambda start, *_: b.compare("<", start, end), run, [*first, done_before])[2]]

    return b.loop(0, workers, drain, [0])[0]


def _cursor(b: Builder, job: Value, part: Int) -> Value:
    return b.offset(job, I8, (part + 1) * _CURSOR_BYTES)


def _help(b: Builder, job: Value) -> None:
    worker = _atomic_add(b, _field(b, job, _Job.started_helpers), 1, "monotonic") + 1
    _atomic_add(b, _field(b, job, _Job.finished), b.call("work", I64, job, worker), "release")
    _release(b, job)


def _wait(b: Builder, job: Value, others_tasks: Value) -> None:
    def unfinished(_: Value) -> Value:
        finished = b.emit(I64, f"load atomic i64, {_field(b, job, _Job.finished)} acquire, align 8")
        return b.compare("<", finished, others_tasks)

    def spin(spins: Value) -> list[Value]:
        with b.when(b.compare(">", spins, _SPINS_BEFORE_YIELD)):  # the helper may need this very core
            b.call("sched_yield", I32)
        return [spins + 1]

    b.while_loop(unfinished, spin, [0])


def _release(b: Builder, job: Value) -> None:
    with b.when(b.compare("==", _atomic_add(b, _field(b, job, _Job.references), -1, "acq_rel"), 1)):
        b.call("free", VOID, job)


def _run_task(b: Builder, tile: Value, buffers: Value, scratch: Value, task: Operand) -> None:
    _call(b, tile, VOID, buffers, scratch, b.value(task))


# XLA's side


def _data_pointers(b: Builder, frame: Value) -> tuple[Value, Value]:
    """An array of the operands' and results' addresses, and the last of them."""
    args, rets = _field(b, frame, ffi.CallFrame.args), _field(b, frame, ffi.CallFrame.rets)
    operands, results = _get(b, args, ffi.Args.size, I64), _get(b, rets, ffi.Rets.size, I64)
    pointers = b.emit(PTR, f"alloca ptr, {operands + results}")

    def copy(buffers: Value, count: Value, destination: Value) -> None:
        def copy_one(i: Value) -> None:
            buffer = b.load(PTR, b.offset(buffers, PTR, i))
            b.store(_get(b, buffer, ffi.Buffer.data), b.offset(destination, PTR, i))

        b.loop(0, count, copy_one)

    copy(_get(b, args, ffi.Args.args), operands, pointers)
    copy(_get(b, rets, ffi.Rets.rets), results, b.offset(pointers, PTR, operands))
    return pointers, b.load(PTR, b.offset(pointers, PTR, operands + results - 1))


def _threads(b: Builder, frame: Value) -> Value:
    """The size of XLA's pool, or 1 if it has none."""
    threads = b.local(8)
    b.store(b.value(1), threads)
    context = _get(b, frame, ffi.CallFrame.ctx)
    _destroy(b, frame, _api(b, frame, "ThreadPool_NumThreads", PTR, ctx=context, num_threads=threads))
    return b.load(I64, threads)


def _schedule_helper(b: Builder, frame: Value, job: Value) -> None:
    # This fails only without a pool, which `_threads` has ruled out.
    context = _get(b, frame, ffi.CallFrame.ctx)
    _api(b, frame, "ThreadPool_Schedule", PTR, ctx=context, task=Value(PTR, "@help", b), data=job)


def _destroy(b: Builder, frame: Value, error: Value) -> None:
    with b.when(b.compare("ne", error, Value(PTR, "null", b))):
        _api(b, frame, "Error_Destroy", VOID, error=error)


def _api(b: Builder, frame: Value, name: str, result: Type, **fields: Value) -> Value:
    struct = getattr(ffi, f"{name}_Args")
    arguments = b.local(ctypes.sizeof(struct))
    _fill(b, arguments, struct, struct_size=ctypes.sizeof(struct), extension_start=0, **fields)
    return _call(b, _get(b, _get(b, frame, ffi.CallFrame.api), getattr(ffi.Api, name)), result, arguments)


# The table of kernels. Python's lock orders the writers; readers take no lock.


def _publish(b: Builder, kernel: Value) -> None:
    bucket = _bucket(b, _get(b, kernel, Kernel.key, I64))
    _fill(b, kernel, Kernel, next=b.load(PTR, bucket))
    b.emit(VOID, f"store atomic {kernel}, {bucket} release, align 8")


def _find(b: Builder, key: Value) -> Value:
    """XLA runs only what it has instantiated, so the key is there."""
    return b.while_loop(
        lambda kernel: b.compare("!=", _get(b, kernel, Kernel.key, I64), key),
        lambda kernel: [_get(b, kernel, Kernel.next)],
        [b.emit(PTR, f"load atomic ptr, {_bucket(b, key)} acquire, align 8")],
    )[0]


def _bucket(b: Builder, key: Value) -> Value:
    return b.offset(Value(PTR, "@kernels", b), PTR, key & (_BUCKETS - 1))


# C structs and function pointers


def _field(b: Builder, struct: Value, field: Any) -> Value:
    return b.offset(struct, I8, field.offset)


def _get(b: Builder, struct: Value, field: Any, type: Type = PTR) -> Value:
    return b.load(type, _field(b, struct, field))


def _fill(b: Builder, pointer: Value, struct: type[Structure], **fields: Operand) -> None:
    for name, value in fields.items():
        b.store(b.value(value), _field(b, pointer, getattr(struct, name)))


def _atomic_add(b: Builder, pointer: Value, amount: Operand, ordering: str) -> Value:
    return b.emit(I64, f"atomicrmw add {pointer}, {b.value(amount)} {ordering}")


def _call(b: Builder, function: Value, result: Type, *args: Value) -> Value:
    return b.emit(result, f"call {result} {function.name}({', '.join(map(str, args))})")
