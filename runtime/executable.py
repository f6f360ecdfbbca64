"""A graph as loaded machine code, by way of the disk cache."""

import os
import struct
from collections.abc import Sequence
from typing import NoReturn

from fusetrace.codegen.cpu.abi import PROGRAM, RUN_TABLE, Status
from fusetrace.codegen.stages import Stages
from fusetrace.ir.errors import OutOfMemoryError
from fusetrace.ir.graph import Graph
from fusetrace.ir.ops import checks
from fusetrace.ir.passes.hooks import dump
from fusetrace.ir.printer import format_graph
from fusetrace.runtime import cache
from fusetrace.runtime.loader import Library
from fusetrace.runtime.support import support

_HEADER = struct.Struct("<qqq?")  # arena bytes, each thread's scratch bytes, loop counters, and whether it is long
_LONG_WORK = 2**19  # some tens of microseconds; releasing the GIL for less would slow other threads


class Executable:
    """Compiled code for `graph`, whose last outputs go back into the parameters at the positions `written`."""

    def __init__(self, graph: Graph, written: Sequence[int]) -> None:
        self.inputs = [x.type for x in graph.params]
        self.results = [x.type for x in graph.outputs[: len(graph.outputs) - len(written)]]
        self.written = tuple(written)
        self.constants = [x.array for x in graph.constants()]
        self._checks = [(op.params, op.source) for op in graph.walk() if op.primitive is checks.check]

        stages = Stages(graph, written)
        name = cache.key(format_graph(graph, sources=False), self.written, stages.target)
        entry = None if os.environ.get("FUSETRACE_DUMP") else cache.read(name)
        if entry is None:
            cache.write(name, entry := _compile(stages))
        self.arena_bytes, self.scratch_bytes, self.counters, self.is_long = _HEADER.unpack_from(entry)
        self._library = Library(entry[_HEADER.size :], [PROGRAM], {RUN_TABLE: support().library[RUN_TABLE]})
        self.address = self._library[PROGRAM]

    def fail(self, status: int, detail: int) -> NoReturn:
        """Raise the error that the program's `status` stands for."""
        if status == Status.NO_MEMORY:
            raise OutOfMemoryError(f"cannot allocate {detail:,} bytes for the intermediate arrays")
        params, source = self._checks[status - Status.FIRST_CHECK]
        raise checks.failure(params, detail, source)


def _compile(stages: Stages) -> bytes:
    program, (text, scratch_bytes) = stages.program, stages.emitted
    if os.environ.get("FUSETRACE_DUMP"):
        dump(program.name, "loops.txt", stages.loops())
        dump(program.name, "llvm.ll", text)
    header = _HEADER.pack(program.arena_bytes, scratch_bytes, len(program.counters), program.work > _LONG_WORK)
    return header + stages.object_code()
