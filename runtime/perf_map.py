"""Names compiled code for Linux's `perf`, which reads lines of an address, a size and a name from /tmp/perf-PID.map."""

import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np

from fusetrace.runtime.environment import is_set

_ELF_SYMBOL = np.dtype(
    [("name", "<u4"), ("info", "u1"), ("other", "u1"), ("section", "<u2"), ("offset", "<u8"), ("size", "<u8")]
)
_FUNCTION, _GLOBAL = 2, 1  # in the low and the high half of `info`


class Function(NamedTuple):
    """One function of an object file."""

    name: str
    offset: int
    size: int
    is_global: bool


def is_wanted() -> bool:
    """Whether FUSETRACE_PERF_MAP asks for the map."""
    return is_set("FUSETRACE_PERF_MAP")


def functions_in(code: bytes) -> list[Function]:
    """The functions that an object file defines, with a global one first. The linker finds no other by its name."""
    file = llvm.ObjectFileRef.from_data(code)
    tables = {
        section.name(): section.data() for section in file.sections() if section.name() in (b".symtab", b".strtab")
    }
    found = [
        Function(tables[b".strtab"][name:].partition(b"\0")[0].decode(), offset, size, info >> 4 == _GLOBAL)
        for name, info, _, _, offset, size in np.frombuffer(tables.get(b".symtab", b""), _ELF_SYMBOL).tolist()
        if info & 15 == _FUNCTION and size
    ]
    return sorted(found, key=lambda function: not function.is_global)


def record(start: int, functions: Iterable[Function], describe: Callable[[str], str]) -> None:
    """Add the functions of an object file whose code lies at `start`."""
    lines = [f"{start + f.offset:x} {f.size:x} {' '.join(describe(f.name).split())}\n" for f in functions]
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW  # anyone may make a link in that folder
    with open(os.open(f"/tmp/perf-{os.getpid()}.map", flags, 0o600), "ab") as file:
        file.write("".join(lines).encode(errors="replace"))
