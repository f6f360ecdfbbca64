"""Runs LLVM: from the text of a module to object code or assembly."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import llvmlite.binding as llvm

from fusetrace.codegen.target import Target
from fusetrace.ir.forking import hold_across_fork

# A target machine serves one module at a time. This is the lock that llvmlite takes around each of its calls, Numba's
# and the garbage collector's included, so a fork that holds it never copies LLVM in the middle of some work.
lock = hold_across_fork(llvm.ffi.lib._lock._lock)
SCALAR_CODE = ".scalar"  # ends the name of a function that is worth LLVM's own passes


def object_code(text: str, target: Target) -> bytes:
    """A position-independent object file."""
    with parsed(text, target) as (module, _):
        return bytes(target_machine(target).emit_object(_cleaned(module, target)))


def assembly(text: str, target: Target) -> str:
    """The same code as `object_code`, to read."""
    with parsed(text, target) as (module, _):
        return str(target_machine(target).emit_assembly(_cleaned(module, target)))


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
def pass_builder(target: Target) -> llvm.PassBuilder:
    """One for each target, since each keeps its memory for good."""
    return llvm.create_pass_builder(target_machine(target), llvm.create_pipeline_tuning_options(speed_level=2))


@contextmanager
def parsed(text: str, target: Target) -> Iterator[tuple[llvm.ModuleRef, llvm.ContextRef]]:
    """A verified module, in a context of its own so that its types and constants are freed with it.

    They are freed here, in order: the garbage collector might take the context first, and crash.
    """
    with lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = target.triple, str(target_machine(target).target_data)
        module.verify()
        yield module, context


def run_once(passes: llvm.ModulePassManager, module: llvm.ModuleRef, target: Target) -> None:
    """Run `passes` and free them, which llvmlite's own `close` fails to do."""
    passes.run(module, pass_builder(target))
    llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger(passes)
    passes.detach()


def _cleaned(module: llvm.ModuleRef, target: Target) -> llvm.ModuleRef:
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    run_once(passes, module, target)
    for function in module.functions:
        if function.name.endswith(SCALAR_CODE):
            _scalar_passes(target).run(function, pass_builder(target))
    return module


@functools.cache
def _scalar_passes(target: Target) -> llvm.FunctionPassManager:
    """What O2 does to a function before it vectorizes: it keeps values in registers across steps, and threads jumps."""
    return pass_builder(target).getFunctionPassManager()
