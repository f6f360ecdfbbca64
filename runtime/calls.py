"""The Python side of the call path: it lays out plans, and serves the calls that native code passes back."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusetrace.codegen.llvm.abi import Slot, Status
from fusetrace.ir.forking import cached_property
from fusetrace.ir.sizes import Size
from fusetrace.ir.types import INT64, Array, ArrayType
from fusetrace.runtime.executable import Compiled, Executable
from fusetrace.runtime.native.entry import InputWord, PlanWord, ResultWord
from fusetrace.runtime.native.guards import FIRST_ROW, KINDS, NUMBERED, Guard
from fusetrace.runtime.native.sizing import Table
from fusetrace.runtime.overlap import find_overlap
from fusetrace.runtime.support import NO_FIT, support

_MOST_BYTES = 2**48  # more than an address space


@dataclass
class CallMapping:
    """How a Python call maps to a program's inputs, and the program's results to what the call returns."""

    guards: Sequence[Guard]  # from row `FIRST_ROW` on
    leaves: Sequence[int]  # for each input, the register in which the guards leave it
    scalars: frozenset[int]  # the inputs that are no ndarrays
    scalar_results: frozenset[int]  # the results that become NumPy scalars
    finish: Callable[..., object] | None  # takes the results and then the exposed objects; None if one result is all
    exposed: Sequence[int] = ()  # registers
    conditions: Sequence[Size] | None = None  # of a shapeless trace, none of which may be negative


class CallPlan:
    """A plan for the native entry point, with every object that its words point to."""

    def __init__(self, executable: Compiled, mapping: CallMapping, run: Callable[..., Any] | None = None) -> None:
        """With `run`, a function of the leaves, the plan only checks the guards and leaves the rest to that."""
        self.executable, self.mapping = executable, mapping
        if isinstance(executable, Executable):
            needed = [executable.arena_bytes, *executable.scratch_needs, *[x.nbytes for x in executable.results]]
            if (most := max(size for size in needed if isinstance(size, int))) > _MOST_BYTES:
                executable.fail(Status.NO_MEMORY, most)
        self._kept: list[object] = []
        self.words = np.zeros(PlanWord.SIZE, INT64)
        self._sizing = Table()
        if mapping.conditions is not None and not run:
            self._sizing.bind(_varying_axes(executable, mapping), mapping.conditions, executable.magnitudes)
        self._word = (lambda size: 0) if run else self._sizing.word  # with `run`, no size is read
        self.run = run or _CopyingCall(executable, mapping)
        self.words[PlanWord.IRREGULAR] = id(self.run)
        self.words[PlanWord.FAIL] = self._object(executable.fail)
        self.words[PlanWord.FINISH] = self._object(mapping.finish) if mapping.finish else 0
        self._list(PlanWord.GUARDS, [(0, 0, 0)] * FIRST_ROW + [self._guard(*guard) for guard in mapping.guards])
        self._list(PlanWord.LEAVES, itertools.starmap(self._leaf, enumerate(executable.inputs)))
        self._list(PlanWord.WRITTEN, executable.written)
        self._list(PlanWord.RESULTS, itertools.starmap(self._result, enumerate(executable.results)))
        self._list(PlanWord.EXPOSED, mapping.exposed)
        if not run:
            assert isinstance(executable, Executable)
            addresses = [array.ctypes.data for array in executable.constants]
            sizes = [self._word(symbol.size) for symbol in executable.symbols]
            self._list(PlanWord.CONSTANTS, [*addresses, *sizes, *[0] * executable.spare_words])
            self.words[PlanWord.PROGRAM] = executable.address
            self.words[PlanWord.ARENA_BYTES] = self._word(executable.arena_bytes)
            self.words[PlanWord.SCRATCH_BYTES] = self._sizing.largest(executable.scratch_needs)
            self.words[PlanWord.IS_LONG] = executable.is_long
        self._list(PlanWord.SIZING, self._sizing.rows)
        lists = (
            PlanWord.GUARDS,
            PlanWord.SIZING,
            PlanWord.LEAVES,
            PlanWord.RESULTS,
            PlanWord.CONSTANTS,
            PlanWord.EXPOSED,
        )
        self.words[PlanWord.WORKSPACE] = Slot.FIRST_BUFFER + sum(self.words[field + 1] for field in lists)

    @property
    def failed_row(self) -> int:
        """The guard that refused the latest call; one past the last if its arrays overlapped."""
        return int(self.words[PlanWord.FAILED_ROW])

    def _object(self, obj: object) -> int:
        """The address of `obj`, which now lives as long as the plan."""
        self._kept.append(obj)
        return id(obj)

    def _address(self, words: Iterable[object]) -> int:
        """The address of a new array of words, or of records of words."""
        self._kept.append(array := np.array(list(words), INT64))
        return array.ctypes.data

    def _list(self, field: PlanWord, records: Iterable[object]) -> None:
        records = list(records)
        self.words[field : field + 2] = self._address(records), len(records)

    def _guard(self, kind: str, source: int, argument: Any) -> tuple[int, int, int]:
        if kind in ("array", "rank"):
            argument = _model(argument)
        return KINDS[kind], source, argument if kind in NUMBERED else self._object(argument)

    def _leaf(self, n: int, type: ArrayType) -> list[int]:
        words = {
            InputWord.REGISTER: self.mapping.leaves[n],
            InputWord.BYTES: -1 if n in self.mapping.scalars else self._word(type.nbytes),
        }
        return [words[field] for field in sorted(words)]

    def _result(self, n: int, type: ArrayType) -> list[int]:
        shape = self._sizing.shape(type.shape) if self._sizing.rows else self._address(map(self._word, type.shape))
        words = {
            ResultWord.DTYPE: self._object(type.dtype),
            ResultWord.NDIM: type.ndim,
            ResultWord.SHAPE: shape,
            ResultWord.BYTES: self._word(type.nbytes),
            ResultWord.IS_SCALAR: n in self.mapping.scalar_results,
        }
        return [words[field] for field in sorted(words)]


class Dispatch:
    """Plans behind native functions.

    `call(*args, **kwargs)` runs the first that fits, or else `miss`. `attempt(args, kwargs)` gives `NO_FIT` instead.
    """

    def __init__(self, miss: Callable[..., Any] | None = None, plans: Iterable[CallPlan] = ()) -> None:
        self._entries = [(plan.words, plan) for plan in plans]
        self._hits = np.zeros(1, INT64)
        self.call, self.attempt = support().entry_points((self._entries, miss, self._hits))

    @property
    def hits(self) -> int:
        """How many calls a plan has served."""
        return int(self._hits[0])

    def use(self, plans: Iterable[CallPlan]) -> None:
        """Try these plans from now on, in this order."""
        self._entries[:] = [(plan.words, plan) for plan in plans]


class _CopyingCall:
    """Runs a program on leaves that the guards have passed, but that are strided, unaligned or byte-swapped.

    It copies those, calls the program through a plan with no guards, and copies back the ones that were written.
    """

    def __init__(self, executable: Compiled, mapping: CallMapping) -> None:
        self.executable, self.scalars, self.conditions = executable, mapping.scalars, mapping.conditions

    @cached_property
    def unguarded(self) -> Dispatch:
        guards = [Guard("item", 0, n) for n in range(len(self.executable.inputs))]
        leaves = range(FIRST_ROW, FIRST_ROW + len(guards))
        mapping = CallMapping(guards, leaves, self.scalars, frozenset(), lambda *results: results, (), self.conditions)
        return Dispatch(plans=[CallPlan(self.executable, mapping)])

    def __call__(self, *leaves: Any) -> Any:
        written = self.executable.written
        if find_overlap(leaves, written):
            return NO_FIT
        plain = [
            x if n in self.scalars else np.require(x, x.dtype.newbyteorder("="), ["C", "A"])
            for n, x in enumerate(leaves)
        ]
        try:
            return self.unguarded.attempt(tuple(plain), {})
        finally:
            for n in written:
                if plain[n] is not leaves[n]:
                    np.copyto(leaves[n], plain[n])


def _varying_axes(executable: Compiled, mapping: CallMapping) -> list[tuple[int, int, Size]]:
    """The register, the number and the size of each axis of an input that no guard fixes."""
    fixed = {guard.source for guard in mapping.guards if guard.kind == "array"}
    inputs = [(register, x.shape) for register, x in zip(mapping.leaves, executable.inputs)]
    return [
        (register, axis, size)
        for register, shape in inputs
        for axis, size in enumerate(shape)
        if register not in fixed or not isinstance(size, int)
    ]


def _model(type: ArrayType) -> Array:
    """An array of `type` that takes no memory."""
    return np.broadcast_to(np.zeros((), type.dtype), type.shape)  # type: ignore[arg-type]
