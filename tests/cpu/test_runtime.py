"""The custom call beneath every native kernel, driven with small hand-built LLVM modules."""

import ctypes
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import pytest
from processes import run_python, start_python

from jtile.lowering.cpu.llvm import I32, I64, PTR, VOID, Module
from jtile.lowering.cpu.machine.target import get_target
from jtile.lowering.cpu.runtime import machine_code, xla_ffi
from jtile.lowering.cpu.runtime.custom_call import FFI_TARGET, native_call

HOST = get_target("host")


def counting_module(target=HOST):
    """With operands (count, x): task i adds i + 1 to x[i], slowly, in scratch that must be its own."""
    module = Module(target)
    b = module.function("tasks", I64, [PTR])
    b.ret(b.resize(b.load(I32, b.load(PTR, b.args[0])), I64))
    b = module.function("tile", VOID, [PTR, PTR, I64])
    buffers, scratch, task = b.args
    cell = b.offset(b.load(PTR, b.offset(buffers, PTR, 2)), I32, task)
    misalignment = b.resize(b.cast("ptrtoint", scratch, I64) & 63, I32)
    b.store(b.load(I32, cell) + misalignment, scratch)

    def increment(_):
        b.emit(VOID, f"store volatile {b.emit(I32, f'load volatile i32, {scratch}') + 1}, {scratch}")

    b.loop(0, task + 1, increment)
    b.store(b.load(I32, scratch), cell)
    b.ret()
    return str(module)


def count_up(count, x, workers=8, target=HOST):
    options = dict(target=target, aliases={1: 0}, scratch_bytes=4, workers=workers)
    return native_call(counting_module(target), [jnp.int32(count), x], [jax.typeof(x)], **options)[0]


def counted(count, size):
    return np.where(np.arange(size) < count, np.arange(size) + 1, 0)


@pytest.mark.parametrize("workers", [1, 2, 64])
def test_each_task_runs_once_with_scratch_of_its_own(workers):
    call = jax.jit(count_up, static_argnums=2)
    for count in (-5, 0, 1, 2, 3, 17, 1000, 3000):
        np.testing.assert_array_equal(call(count, jnp.zeros(3000, jnp.int32), workers), counted(count, 3000))


def test_many_short_calls_from_many_threads():
    """Helpers often start after such a call has returned."""
    repeat = jax.jit(lambda n, x: jax.lax.fori_loop(0, 500, lambda _, x: count_up(n, x), x))
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda n: np.asarray(repeat(n, jnp.zeros(40, jnp.int32))), range(40))
    for n, result in enumerate(results):
        np.testing.assert_array_equal(result, 500 * counted(n, 40))


def test_an_aliased_operand_is_updated_in_place_only_when_donated():
    x = jnp.zeros(1 << 16, jnp.int32)
    jax.jit(count_up)(3, x).block_until_ready()
    assert not x.any()
    address = x.unsafe_buffer_pointer()
    assert jax.jit(count_up, donate_argnums=1)(3, x).unsafe_buffer_pointer() == address


def test_code_for_another_cpu_is_refused():
    foreign = get_target("neon" if HOST.is_x86 else "avx2")
    with pytest.raises(Exception, match="compiled for a machine with .* which this one lacks"):
        count_up(1, jnp.zeros(4, jnp.int32), target=foreign).block_until_ready()


def test_assembly_is_that_of_the_target():
    neon = get_target("neon")
    assert re.search(r"\bldr\s+w\d", machine_code.assembly(counting_module(neon), neon))


def test_an_exported_call_runs_in_a_fresh_process(tmp_path):
    checks = [jax.export.DisabledSafetyCheck.custom_call(FFI_TARGET)]
    exported = jax.export.export(jax.jit(count_up), disabled_checks=checks)(3, jnp.zeros(4, jnp.int32))
    (tmp_path / "call").write_bytes(exported.serialize())
    code = f"""
import jax, numpy as np, jtile
call = jax.export.deserialize(bytearray(open({str(tmp_path / "call")!r}, "rb").read())).call
print(call(3, np.zeros(4, np.int32)))"""
    assert run_python(code) == "[1 2 3 0]"


def test_a_call_runs_from_the_compilation_cache(tmp_path):
    code = f"""
import jax, numpy as np
from {__name__} import count_up
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
print(jax.jit(count_up)(3, np.zeros(4, np.int32)), "/jax/compilation_cache/cache_hits" in events)"""
    cache = dict(JAX_COMPILATION_CACHE_DIR=str(tmp_path), JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
    assert [run_python(code, **cache) for _ in range(2)] == ["[1 2 3 0] False", "[1 2 3 0] True"]


def test_guard_pages_catch_an_access_one_element_too_far():
    """The tests of memory safety rest on this."""
    code = f"""
import jax.numpy as jnp, guard_pages, resource
from {__name__} import count_up
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with guard_pages.guarded():
    for count in (3, 4):
        print(count_up(count, jnp.zeros(3, jnp.int32)), flush=True)"""
    done = start_python(code)
    assert done.stdout == "[1 2 3]\n"
    assert -done.returncode in (signal.SIGSEGV, signal.SIGBUS)


HEADER = re.sub(r"//.*", "", (Path(jaxlib.__file__).parent / "include/xla/ffi/api/c_api.h").read_text())
HEADER = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\);", r"void* \1;", HEADER)


def header_struct(name):
    """The struct as the header declares it, laid out by ctypes; None if `name` is not a struct."""
    if not (body := re.search(rf"struct {name} {{(.*?)}}", HEADER, re.DOTALL)):
        return None
    fields = []
    for kind, field in re.findall(r"(\S+)\s+(\w+);", body[1]):
        is_word = kind.endswith("*") or kind in ("size_t", "int64_t")
        fields.append((field, ctypes.c_int64 if is_word else header_struct(kind) or ctypes.c_int))
    return type(
        name,
        (ctypes.Structure,),
        {"_fields_": fields, "_anonymous_": [f for f, _ in fields if f == "extension_base"]},
    )


HEADER = re.sub(r"void \(\*(\w+)\)\(.*?\);", r"void* \1;", HEADER)
STRUCTS = [x for x in vars(xla_ffi).values() if isinstance(x, type) and x.__module__ == xla_ffi.__name__]


@pytest.mark.parametrize("struct", [s for s in STRUCTS if issubclass(s, ctypes.Structure)])
def test_struct_offsets_are_those_of_the_header(struct):
    declared = header_struct(f"XLA_FFI_{struct.__name__}")
    for name, _ in struct._fields_:
        if not name.startswith("_unused"):
            ours, theirs = getattr(struct, name), getattr(declared, name)
            assert (name, ours.offset, ours.size) == (name, theirs.offset, theirs.size)


def test_constants_are_those_of_the_header():
    assert f"XLA_FFI_Extension_Metadata = {xla_ffi.METADATA_EXTENSION}," in HEADER
    assert f"XLA_FFI_Error_Code_FAILED_PRECONDITION = {xla_ffi.FAILED_PRECONDITION}," in HEADER
    assert f"XLA_FFI_ExecutionStage_INSTANTIATE = {xla_ffi.INSTANTIATE}," in HEADER
    assert f"#define XLA_FFI_API_MAJOR {xla_ffi.API_VERSION[0]}\n" in HEADER
