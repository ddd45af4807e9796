"""From the text of an LLVM module to machine code."""

from __future__ import annotations

import functools

import llvmlite.binding as binding

from jtile.lowering.cpu.machine.target import Target
from jtile.lowering.cpu.runtime.linker import Image, link

binding.initialize_all_targets()
binding.initialize_all_asmprinters()

# The emitter has already vectorised, unrolled and shared subexpressions, and the code generator hoists
# invariants and strength-reduces addresses. LLVM's full pipeline would only add compile time.
_PASSES = (
    binding.ModulePassManager.add_always_inliner_pass,
    binding.ModulePassManager.add_sroa_pass,
    binding.ModulePassManager.add_instruction_combine_pass,
    binding.ModulePassManager.add_simplify_cfg_pass,
    binding.ModulePassManager.add_aggressive_dce_pass,
    binding.ModulePassManager.add_global_dead_code_eliminate_pass,
)


@functools.lru_cache(maxsize=256)
def image(module_text: str, target: Target) -> Image:
    """A module's code and constants, ready to be copied to the start of a page."""
    machine = _kernel_machine(target)
    return link(machine.emit_object(_optimised(module_text, machine)))


def assembly(module_text: str, target: Target) -> str:
    """The same code as `image`, for people to read."""
    machine = _kernel_machine(target.for_module(module_text))
    return machine.emit_assembly(_optimised(module_text, machine))


def load_for_good(module_text: str, *names: str) -> dict[str, int]:
    """Compiles a module that may call the C library into this process, and gives the addresses of `names`."""
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(reloc="pic")
    # llvmlite's memory manager keeps an object's sections together, as the small code model needs.
    engine = binding.create_mcjit_compiler(_optimised(module_text, machine), machine, use_lmm=True)
    engine.finalize_object()
    addresses = {name: engine.get_global_value_address(name) for name in names}
    engine.detach()  # XLA may call the code while Python shuts down
    return addresses


@functools.cache
def _kernel_machine(target: Target) -> binding.TargetMachine:
    """Kernels call nothing outside themselves, so they can be ELF objects on every system."""
    features = [*sorted(target.features), *(() if target.is_x86 else ["reserve-x18"])]
    return binding.Target.from_triple(f"{target.architecture}-unknown-linux-gnu").create_target_machine(
        cpu="x86-64" if target.is_x86 else "generic",
        features=",".join(f"+{name}" for name in features),
        opt=2,
        reloc="pic",
        codemodel="small",
    )


def _optimised(module_text: str, machine: binding.TargetMachine) -> binding.ModuleRef:
    # A context of its own lets the module's types and constants be freed with it.
    module = binding.parse_assembly(module_text, binding.create_context())
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    passes = binding.create_new_module_pass_manager()
    for add_pass in _PASSES:
        add_pass(passes)
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return module
