"""Links object code into this process, with LLVM's ORC."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence

import llvmlite.binding as llvm

from fusetrace.codegen import target
from fusetrace.codegen.llvm import machine
from fusetrace.runtime import perf_map

_LIBRARIES_PER_LINKER = 16
_numbers = itertools.count()


class LoadedCode:
    """Object files in this process's memory, which are unloaded when this object dies.

    `describe` gives the name that `perf` is to show for each function.
    """

    def __init__(
        self,
        files: Sequence[bytes],
        exports: Iterable[str],
        imports: Mapping[str, int],
        describe: Callable[[str], str] = "fusetrace: {}".format,
    ) -> None:
        mapped = list(filter(None, map(perf_map.functions_in, files))) if perf_map.is_wanted() else []
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in files:
            builder.add_object_img(code)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in {*exports, *[functions[0].name for functions in mapped]}:
            builder.export_symbol(name)
        with machine.lock:
            number = next(_numbers)
            linker = _linker(number // _LIBRARIES_PER_LINKER)
            self._tracker = builder.link(linker, f"fusetrace{number}")
            # Threads may still be running the code at exit.
            weakref.finalize(self, _unload, self._tracker, linker).atexit = False
        for functions in mapped:
            perf_map.record(self[functions[0].name] - functions[0].offset, functions, describe)

    def __getitem__(self, name: str) -> int:
        """The address of an exported symbol."""
        return int(self._tracker[name])


def _unload(tracker: llvm.ResourceTracker, _linker: llvm.LLJIT) -> None:
    """Holding the linker until now keeps the garbage collector from taking it first, which would crash."""
    tracker.close()


@functools.lru_cache(maxsize=1)
def _linker(_generation: int) -> llvm.LLJIT:
    """A linker keeps 10 kB of every library that it has ever loaded, so each serves a few and dies with the last.

    JITLink puts a library's sections side by side. RuntimeDyld, the default, maps each on its own, and aborts the
    process when other memory leaves them more than 2 GB apart.
    """
    return llvm.create_lljit_compiler(machine.target_machine(target.host()), use_jit_link=True)
