"""A graph as loaded machine code, by way of the disk cache.

The cache's key is the text of the optimized graph, so a hit skips planning as well as LLVM. What callers need to know
of the plan, such as the size of the arena, is therefore stored beside the object code.
"""

import ctypes
import functools
import io
import json
import os
from collections.abc import Sequence
from typing import NoReturn, cast

import numpy as np

from fusetrace.codegen.cpu.versions import short_examples
from fusetrace.codegen.llvm.abi import EXTERN, FOREIGN_TABLE, PROGRAM, RUN_TABLE, TIMES, Status
from fusetrace.codegen.pipeline import Stages
from fusetrace.ir.errors import OutOfMemoryError
from fusetrace.ir.files.sizes import decode_size, encode_size
from fusetrace.ir.graph import Graph
from fusetrace.ir.ops import checks
from fusetrace.ir.ops.checks import CheckParams
from fusetrace.ir.passes.hooks import dump, is_dumping
from fusetrace.ir.printer import format_graph
from fusetrace.ir.scopes import locals_in
from fusetrace.ir.types import INT64, Array, ArrayType
from fusetrace.ir.varying import magnitudes, symbols_in
from fusetrace.runtime import cache
from fusetrace.runtime.externs import address_of
from fusetrace.runtime.foreign import ForeignTable
from fusetrace.runtime.loader import LoadedCode
from fusetrace.runtime.support import num_threads, support

_LONG_RUN_COST = 2**19  # some tens of microseconds; releasing the GIL for less would slow other threads
_free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", ctypes.CDLL(None)))


class Compiled:
    """What callers need to know of a program on any device."""

    def __init__(self, graph: Graph, stages: Stages) -> None:
        self.inputs = [x.type for x in graph.params]
        count = len(graph.outputs) - len(stages.written)
        # By position, the results whose shape depends on data. The program allocates each, and returns a *receipt*:
        # words with the block's address and then the shape. In `results`, each has the type of that.
        self.handed = {n: x.type for n, x in enumerate(graph.outputs[:count]) if locals_in(x.shape)}
        self.results = [
            ArrayType(INT64, (1 + len(legal.shape),)) if n in self.handed else x.type
            for n, (x, legal) in enumerate(zip(graph.outputs[:count], stages.graph.outputs))
        ]
        self.written = tuple(stages.written)
        graph = stages.graph  # which has no complex values, and so may have other constants
        self.constants = [x.array for x in graph.constants()]
        self.symbols = symbols_in(x.shape for x in self.inputs)
        self.magnitudes = magnitudes(graph) if self.symbols else []
        self._checks = [(CheckParams.of(op), op.source) for op in graph.walk() if op.primitive is checks.check]

    @property
    def may_fail(self) -> bool:
        """Whether the program has checks."""
        return bool(self._checks)

    def fail(self, status: int, *details: int) -> NoReturn:
        """Raise the error that the program's `status` stands for."""
        if status == Status.NO_MEMORY:
            raise OutOfMemoryError(f"cannot allocate {details[0]:,} bytes for the intermediate arrays")
        if status == Status.BAD_SIZE:
            raise OutOfMemoryError("the sizes of the arguments make an array too large to index")
        params, source = self._checks[status - Status.FIRST_CHECK]
        raise checks.failure(params, details, source)


class Executable(Compiled):
    """Compiled code for `graph`, whose last outputs go back into the parameters at the positions `written`.

    If it is given `stages` that are timed, each call adds to `times`: a row of nanoseconds and runs for each launch.
    """

    def __init__(self, graph: Graph, written: Sequence[int], stages: Stages | None = None) -> None:
        super().__init__(graph, stages := stages or Stages(graph, written))
        graph, symbols = stages.graph, self.symbols
        facts = [(symbol.bounds, short_examples([symbol]).get(symbol)) for symbol in symbols]
        name = cache.key(format_graph(graph, sources=False), self.written, facts, stages.target, stages.is_timed)
        entry = None if is_dumping() else cache.read(name)
        if entry is None:
            cache.write(name, entry := _compile(stages))
        header, _, code = entry.partition(b"\n")
        self.spare_words, self.is_long, lengths, externs, *sizes = json.loads(header)
        self.arena_bytes, *self.scratch_needs = (decode_size(size, symbols) for size in sizes)
        self._foreign = ForeignTable(graph)
        imports = {RUN_TABLE: support().code[RUN_TABLE], FOREIGN_TABLE: self._foreign.address}
        imports |= {symbol: address_of(symbol) for symbol in externs}
        if stages.is_timed:
            self.times = np.zeros((len(stages.program.launches), 2), INT64)
            imports[TIMES] = self.times.ctypes.data
        files = list(map(io.BytesIO(code).read, lengths))
        self._code = LoadedCode(files, [PROGRAM], imports, functools.partial(_perf_name, stages))
        self.address = self._code[PROGRAM]

    def collect(self, results: Sequence[object]) -> list[object]:
        """`results`, with an array in place of each receipt, whose block is then freed."""
        collected = list(results)
        try:
            for n, type in self.handed.items():
                address, *shape = cast(Array, results[n]).tolist()
                collected[n] = array = np.empty(shape[: type.ndim], type.dtype)
                ctypes.memmove(array.ctypes.data, address, array.nbytes)
        finally:
            for n in self.handed:
                _free(int(cast(Array, results[n])[0]))
        return collected


def dump_stages(stages: Stages) -> None:
    """Write the loops and the LLVM IR, if dumps are asked for."""
    dump(stages.program.name, "loops.txt", stages.loops)
    dump(stages.program.name, "llvm.ll", lambda: stages.emitted.text)


def _perf_name(stages: Stages, symbol: str) -> str:
    """The program, the function, and for a kernel the last line of the first group that launches it."""
    kernel, groups = symbol.partition(".")[0], stages.program.groups
    ops = next((x.group.ops for x in groups if any(launch.kernel.name == kernel for launch in x.launches)), [])
    places = [f" ({os.path.basename(op.source.file)}:{op.source.line})" for op in ops if op.source]
    return f"{stages.program.name}: {symbol}{''.join(places[-1:])}"


def _compile(stages: Stages) -> bytes:
    """A line of JSON, and then the object files."""
    program = stages.program
    dump_stages(stages)
    sizes = [encode_size(size, program.sizes) for size in (program.arena_bytes, *program.scratch_needs)]
    files = stages.object_files(num_threads())
    externs = [name for name in stages.emitted.module.declarations if name.startswith(EXTERN)]
    # SciPy's loops may take the GIL to warn, so a worker must never run one while the caller holds that.
    is_long = program.run_cost > _LONG_RUN_COST or (bool(externs) and any(x.tasks != 1 for x in program.launches))
    header = json.dumps([stages.emitted.spare_words, is_long, [*map(len, files)], externs, *sizes])
    return b"".join([header.encode(), b"\n", *files])
