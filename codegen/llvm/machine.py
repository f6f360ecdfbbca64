"""Runs LLVM: from the text of a module to object code or assembly."""

import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import llvmlite.binding as llvm

from fusetrace.codegen.target import Target
from fusetrace.ir.forking import hold_across_fork

MOST_WORKERS = 8
# Each guards one worker's code generator. They come before `lock`, which a worker takes while it has its own.
_worker_locks = [hold_across_fork(threading.RLock()) for _ in range(MOST_WORKERS)]
# A target machine serves one module at a time. This is the lock that llvmlite takes around each of its calls, Numba's
# and the garbage collector's included, so a fork that holds it never copies LLVM in the middle of some work.
lock = hold_across_fork(llvm.ffi.lib._lock._lock)
SCALAR_CODE = ".scalar"  # ends the name of a function that is worth LLVM's own passes


def object_code(text: str, target: Target, worker: int = 0) -> bytes:
    """A position-independent object file. Calls for different workers run side by side."""
    with _worker_locks[worker], _in_own_context(text, target) as (module, _):
        with lock:
            _cleaned(module, target)
        return _emitted(_code_generator(target, worker), module)


def object_files(texts: Sequence[str], target: Target) -> list[bytes]:
    """The object code of up to `MOST_WORKERS` modules, on a thread for each."""
    files: dict[int, bytes] = {}

    def help_out(n: int) -> None:
        with suppress(Exception):  # the caller then compiles this one itself, and gets the error
            files[n] = object_code(texts[n], target, n)

    helpers = []
    with suppress(RuntimeError):  # no thread can be started, as when Python is shutting down
        for n in range(1, len(texts)):
            (helper := threading.Thread(target=help_out, args=(n,), name="fusetrace compiler")).start()
            helpers.append(helper)
    files[0] = object_code(texts[0], target)
    for helper in helpers:
        helper.join()
    return [files.get(n) or object_code(text, target) for n, text in enumerate(texts)]


def _emitted(generator: llvm.TargetMachine, module: llvm.ModuleRef) -> bytes:
    """`generator.emit_object(module)` without `lock`, which LLVM does not need while neither object is shared."""
    library = llvm.ffi.lib
    with llvm.ffi.OutputString() as error:
        if not (buffer := library.LLVMPY_TargetMachineEmitToMemory._cfn(generator, module, 1, error)):
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer))
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)


def assembly(text: str, target: Target) -> str:
    """The same code as `object_code`, to read."""
    with parsed(text, target) as (module, _):
        return str(target_machine(target).emit_assembly(_cleaned(module, target)))


def target_machine(target: Target) -> llvm.TargetMachine:
    """LLVM's code generator for `target`, for use under `lock`."""
    return _code_generator(target, None)


@functools.cache
def _code_generator(target: Target, worker: int | None) -> llvm.TargetMachine:
    with lock:
        _initialize()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()  # for the instructions that ask about the CPU


@functools.cache
def pass_builder(target: Target) -> llvm.PassBuilder:
    """One for each target, since each keeps its memory for good."""
    return llvm.create_pass_builder(target_machine(target), llvm.create_pipeline_tuning_options(speed_level=2))


@contextmanager
def parsed(text: str, target: Target) -> Iterator[tuple[llvm.ModuleRef, llvm.ContextRef]]:
    """A verified module, with `lock` held."""
    with lock, _in_own_context(text, target) as opened:
        yield opened


@contextmanager
def _in_own_context(text: str, target: Target) -> Iterator[tuple[llvm.ModuleRef, llvm.ContextRef]]:
    """A verified module, in a context of its own so that its types and constants are freed with it.

    They are freed here, in order: the garbage collector might take the context first, and crash.
    """
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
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
