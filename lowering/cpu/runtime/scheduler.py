"""Shares a kernel's tasks with XLA's thread pool.

A helper thread may start late, even after the call has returned. So the job lives on the heap with a
reference count, a thread touches the call's buffers only after it has claimed a task, and the caller works
too and waits for tasks, never for helpers.

Threads wake one another as a tree, each once it has claimed a task: the call is then sure to be alive, and
nobody is woken for work that is gone. Idle helpers sleep in XLA's pool.

The tasks are cut into one range per worker. A core starts on the same range every time, so it finds the
data that it last touched in its own cache, and then helps with the others' ranges.
"""

from __future__ import annotations

from ctypes import Structure, c_int64

from jtile.lowering.cpu.llvm import I8, I32, I64, PTR, VOID, Builder, Int, Module, Operand, Value
from jtile.lowering.cpu.runtime import c
from jtile.lowering.cpu.runtime import xla_ffi as ffi

WAKES = 4  # how many more helpers each thread wakes
_CLAIMS_PER_RANGE = 8  # a claim takes this fraction of what is left of a range
_CURSOR_BYTES = 128  # each range's cursor has cache lines of its own, after the job
_SPINS_BEFORE_YIELD = 20_000


class _Job(Structure):
    _fields_ = tuple(
        (name, c_int64)
        for name in (
            *("finished", "references", "started_helpers", "awake"),  # these change, atomically
            *("count", "workers", "tile", "buffers", "scratch", "scratch_bytes", "frame"),
        )
    )


def define_workers(module: Module) -> None:
    for name, result, parameters, body in (("work", I64, [PTR, I64], _work), ("help", VOID, [PTR], _help)):
        b = module.function(name, result, parameters)
        b.ret(body(b, *b.args))


def run_tasks(
    b: Builder,
    frame: Value,
    tile: Value,
    count: Value,
    buffers: Value,
    scratch: Value,
    scratch_bytes: Value,
    most: Value,
) -> None:
    """Runs `count` tasks on at most `most` threads, each with `scratch_bytes` of its own."""
    wanted = b.value(b.minimum(count, most))
    [workers] = b.branch(
        b.compare(">", wanted, 1), lambda: [b.minimum(wanted, _threads(b, frame))], lambda: [1]
    )

    def alone() -> None:
        b.loop(0, count, lambda task: _run_task(b, tile, buffers, scratch, task))

    def together() -> None:
        job = b.call("malloc", PTR, b.value((workers + 1) * _CURSOR_BYTES))
        b.loop(0, workers, lambda part: b.store(b.value(part * count // workers), _cursor(b, job, part)))
        c.fill(b, job, _Job, finished=0, references=1, started_helpers=0, awake=1, frame=frame, count=count)
        c.fill(b, job, _Job, workers=workers, tile=tile, buffers=buffers)
        c.fill(b, job, _Job, scratch=scratch, scratch_bytes=scratch_bytes)
        _wait(b, job, count - b.call("work", I64, job, b.value(0)))
        _release(b, job)

    b.branch(b.compare(">", workers, 1), together, alone)


def _work(b: Builder, job: Value, worker: Value) -> Value:
    """Runs tasks until none is left, and counts them. Claims shrink as a range ends, to finish evenly."""
    count, workers = c.get(b, job, _Job.count, I64), c.get(b, job, _Job.workers, I64)
    tile, buffers = c.get(b, job, _Job.tile), c.get(b, job, _Job.buffers)
    scratch = b.offset(c.get(b, job, _Job.scratch), I8, worker * c.get(b, job, _Job.scratch_bytes, I64))
    home = b.cast("zext", b.call("sched_getcpu", I32), I64) if b.target.system == "linux" else worker

    def drain(turn: Value, done_before: Value) -> list[Operand]:
        part = (home + turn) % workers
        cursor, end = _cursor(b, job, part), (part + 1) * count // workers

        def claim(position: Operand) -> list[Operand]:
            size = b.maximum((end - position) // _CLAIMS_PER_RANGE, 1)
            [start] = b.branch(  # a range that is used up is only read, so that its line stays shared
                b.compare("<", position, end),
                lambda: [c.atomic_add(b, cursor, size, "monotonic")],
                lambda: [end],
            )
            return [start, b.minimum(start + size, end)]

        def run(start: Value, stop: Value, done: Value) -> list[Operand]:
            with b.when(b.compare("==", done, 0)):
                _wake_helpers(b, job, workers)
            b.loop(start, stop, lambda task: _run_task(b, tile, buffers, scratch, task))
            return [*claim(stop), done + stop - start]

        first = claim(b.emit(I64, f"load atomic i64, {cursor} monotonic, align 8"))
        return [b.while_loop(lambda start, *_: b.compare("<", start, end), run, [*first, done_before])[2]]

    return b.loop(0, workers, drain, [0])[0]


def _cursor(b: Builder, job: Value, part: Int) -> Value:
    return b.offset(job, I8, (part + 1) * _CURSOR_BYTES)


def _help(b: Builder, job: Value) -> None:
    worker = c.atomic_add(b, c.field(b, job, _Job.started_helpers), 1, "monotonic") + 1
    c.atomic_add(b, c.field(b, job, _Job.finished), b.call("work", I64, job, worker), "release")
    _release(b, job)


def _wait(b: Builder, job: Value, others_tasks: Value) -> None:
    def unfinished(_: Value) -> Value:
        finished = b.emit(I64, f"load atomic i64, {c.field(b, job, _Job.finished)} acquire, align 8")
        return b.compare("<", finished, others_tasks)

    def spin(spins: Value) -> list[Value]:
        with b.when(b.compare(">", spins, _SPINS_BEFORE_YIELD)):  # the helper may need this very core
            b.call("sched_yield", I32)
        return [spins + 1]

    b.while_loop(unfinished, spin, [0])


def _release(b: Builder, job: Value) -> None:
    with b.when(b.compare("==", c.atomic_add(b, c.field(b, job, _Job.references), -1, "acq_rel"), 1)):
        b.call("free", VOID, job)


def _run_task(b: Builder, tile: Value, buffers: Value, scratch: Value, task: Operand) -> None:
    c.call(b, tile, VOID, buffers, scratch, b.value(task))


def _threads(b: Builder, frame: Value) -> Value:
    """The size of XLA's pool, or 1 if it has none."""
    threads = b.local(8)
    b.store(b.value(1), threads)
    context = c.get(b, frame, ffi.CallFrame.ctx)
    c.ignore(b, frame, c.call_xla(b, frame, "ThreadPool_NumThreads", PTR, ctx=context, num_threads=threads))
    return b.load(I64, threads)


def _wake_helpers(b: Builder, job: Value, workers: Value) -> None:
    frame, awake = c.get(b, job, _Job.frame), c.atomic_add(b, c.field(b, job, _Job.awake), WAKES, "monotonic")

    def wake(_: Value) -> None:
        c.atomic_add(b, c.field(b, job, _Job.references), 1, "monotonic")
        # This fails only without a pool, which `_threads` has ruled out.
        context = c.get(b, frame, ffi.CallFrame.ctx)
        c.call_xla(b, frame, "ThreadPool_Schedule", PTR, ctx=context, task=Value(PTR, "@help", b), data=job)

    b.loop(awake, b.minimum(awake + WAKES, workers), wake)
