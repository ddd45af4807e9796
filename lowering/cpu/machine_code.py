"""From the text of an LLVM module to object code, and from object code to functions in this process."""

from __future__ import annotations

import functools

import llvmlite.binding as binding

from jtile.lowering.cpu.target import Target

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
def object_code(module_text: str, target: Target) -> bytes:
    """The relocatable object file for a module."""
    machine = _shared_machine(target)
    return machine.emit_object(_optimised(module_text, machine))


def assembly(module_text: str, target: Target) -> str:
    """The same code as `object_code`, for people to read."""
    machine = _shared_machine(target)
    return machine.emit_assembly(_optimised(module_text, machine))


def load(code: bytes) -> binding.ExecutionEngine:
    """Links an object file into this process. Its functions live as long as the result does."""
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine()
    # llvmlite's memory manager keeps an object's sections together, as the small code model needs.
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine, use_lmm=True)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


@functools.cache
def _shared_machine(target: Target) -> binding.TargetMachine:
    return binding.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.feature_string, opt=2, reloc="pic", codemodel="small"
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
