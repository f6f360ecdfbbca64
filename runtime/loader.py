"""Links object code into this process, with LLVM's ORC."""

import functools
import itertools
import os
import sys
from collections.abc import Iterable, Mapping

import llvmlite.binding as llvm

from fusetrace.codegen import machine, target

_numbers = itertools.count()

# A child must not inherit LLVM in the middle of another thread's work.
os.register_at_fork(
    before=machine.lock.acquire, after_in_parent=machine.lock.release, after_in_child=machine.lock.release
)


class Library:
    """Loaded code, which is unloaded when this object dies."""

    def __init__(self, code: bytes, exports: Iterable[str], imports: Mapping[str, int]) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        with machine.lock:
            self._tracker = builder.link(_linker(), f"fusetrace{next(_numbers)}")

    def __getitem__(self, name: str) -> int:
        """The address of an exported symbol."""
        return int(self._tracker[name])


@functools.cache
def _linker() -> llvm.LLJIT:
    return llvm.create_lljit_compiler(machine.target_machine(target.host()), use_jit_link=sys.platform == "darwin")
