"""A planned program's kernels as one LLVM module, and that as PTX."""

import functools
from collections.abc import Sequence
from pathlib import Path

import llvmlite.binding as llvm

from fusetrace.codegen.cuda.kernel import write_kernel
from fusetrace.codegen.llvm import machine
from fusetrace.codegen.llvm.builder import Module
from fusetrace.codegen.loop_ir.loops import Check
from fusetrace.codegen.loop_ir.program import Kernel
from fusetrace.codegen.loop_ir.traversal import contains
from fusetrace.codegen.target import Target
from fusetrace.ir.errors import CUDA_ADVICE, ToolError

_LIBDEVICE_PREFIX = "__nv_"


def emit(kernels: Sequence[Kernel], target: Target) -> Module:
    """The LLVM IR of the kernels. The host runs the control flow between them."""
    module = Module(target=target)
    module.libm_prefix = _LIBDEVICE_PREFIX
    may_fail = any(contains(kernel.body, Check) for kernel in kernels)
    for kernel in kernels:
        write_kernel(module, kernel, target, may_fail)
    return module


def ptx(text: str, target: Target) -> str:
    """The PTX of a module. Unlike a CPU's kernels, these count on LLVM to unroll loops and to join loads."""
    with machine.parsed(text, target) as (module, context):
        if _LIBDEVICE_PREFIX in text:
            _link_libdevice(module, llvm.parse_bitcode(_libdevice(), context))
        machine.run_once(machine.pass_builder(target).getModulePassManager(), module, target)
        return str(machine.target_machine(target).emit_assembly(module))


def _link_libdevice(module: llvm.ModuleRef, library: llvm.ModuleRef) -> None:
    library.triple, library.data_layout = module.triple, module.data_layout
    for function in library.functions:
        if not function.is_declaration:
            function.linkage = "linkonce_odr"  # so that only those that are called come along
    module.link_in(library)
    for function in module.functions:
        if function.linkage == llvm.Linkage.linkonce_odr:
            function.linkage = "internal"


@functools.cache
def _libdevice() -> bytes:
    """NVIDIA's math library, which stands in for the C library's."""
    try:
        from cuda.pathfinder import find_bitcode_lib

        return Path(find_bitcode_lib("device")).read_bytes()
    except (ImportError, RuntimeError) as error:
        raise ToolError(f"this program needs NVIDIA's math library, libdevice. {CUDA_ADVICE}") from error
