"""Runs LLVM: from the text of a module to object code or assembly."""

import functools
import threading

import llvmlite.binding as llvm

from fusetrace.codegen.target import Target

lock = threading.Lock()  # a target machine serves one module at a time


def object_code(text: str, target: Target) -> bytes:
    """A position-independent object file."""
    with lock:
        return bytes(target_machine(target).emit_object(_prepare(text, target)))


def assembly(text: str, target: Target) -> str:
    """The same code as `object_code`, to read."""
    with lock:
        return str(target_machine(target).emit_assembly(_prepare(text, target)))


@functools.cache
def target_machine(target: Target) -> llvm.TargetMachine:
    """LLVM's code generator for `target`."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()  # for the instructions that ask about the CPU
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _pass_builder(target: Target) -> llvm.PassBuilder:
    """One for each target, since each keeps its memory for good."""
    return llvm.create_pass_builder(target_machine(target), llvm.create_pipeline_tuning_options(speed_level=2))


def _prepare(text: str, target: Target) -> llvm.ModuleRef:
    # In a context of its own, a module's types and constants are freed with it.
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(target_machine(target).target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, _pass_builder(target))
    return module
