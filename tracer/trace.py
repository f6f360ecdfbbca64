"""A trace in progress: the graph so far, and the value that each array's memory holds in it."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Literal, NamedTuple

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.errors import Source, TracingError
from fusetrace.ir.graph import Constant, Operand, Params, Primitive, Value
from fusetrace.ir.ops import compaction, indexing, movement, sizing
from fusetrace.ir.ops.checks import CheckParams
from fusetrace.ir.ops.sizing import BindParams
from fusetrace.ir.params import replace_params
from fusetrace.ir.resize import Resizer
from fusetrace.ir.scopes import Local
from fusetrace.ir.sizes import Size
from fusetrace.ir.types import Array, ArrayType
from fusetrace.ir.value_numbers import ValueNumbers
from fusetrace.tracer.process import on_exit
from fusetrace.tracer.sizes import Sizes
from fusetrace.tracer.sources import user_source

MOST_OPERATIONS = 1_000_000
_LARGE, _RARE = 2**16, 64  # so many elements are not stored if only one in so many differs from the others


class Origin(NamedTuple):
    """Where a parameter came from, and how to get its value if tracing may depend on that."""

    description: str
    reveal: Callable[[], Array] | None = None  # gives its value, and adds a guard on that
    outside: Operand | None = None  # its value in the enclosing trace
    is_differentiated: bool = False
    reveal_as_int: Callable[[], Array] | None = None  # for a NumPy integer; see `Tracer.value`
    is_changing: bool = False  # whether it is revealed only for a use that cannot do without its value


class TooLargeError(TracingError):
    """The trace has, or would get, more than `MOST_OPERATIONS`."""


class MergeError(TracingError):
    """What a traced branch or a rolled loop does cannot be put into its results. Unrolling might avoid that."""


class Alias(NamedTuple):
    """Why two storages may be one: NumPy may have made a view at `source`, or paths `merge` there.

    If a bool in the storage `same` says whether they are, a write to one is repeated on the other under that
    condition. If not, reading the other is an error from then on.
    """

    source: Source | None
    is_from_merge: bool = False
    same: Storage | None = None

    def error(self) -> TracingError:
        """The error for reading one of them after a write to the other."""
        place = f"{self.source.excerpt() if self.source else ''}\nIt starts to matter after a write, and is needed at:"
        if self.is_from_merge:
            cause = "an array may or may not be a view of another, or an item of a list, by the path that is taken"
            return MergeError(f"{cause}. Add `.copy()` where it is assigned or appended, in:\n{place}", user_source())
        return TracingError(
            "this depends on whether NumPy made a view or a copy, which follows from a memory layout that a trace does "
            f"not have. Add `.copy()` where the choice is made, or `np.ascontiguousarray` before it:\n{place}",
            user_source(),
        )


class Storage:
    """The memory behind an array and its views.

    It holds either a `value` of the graph, or a `concrete` ndarray. An array that is made while tracing, as by
    `np.zeros`, stays concrete until a traced value is written into it, so that NumPy itself can work on it.
    """

    __slots__ = (
        "__weakref__",
        "aliases",
        "concrete",
        "escapes",
        "is_argument",
        "is_counter",
        "layout_matters",
        "read_only_if",
        "strides",
        "trace",
        "type",
        "value",
        "why_unknown",
    )

    def __init__(self, trace: Trace, content: Operand | Array, strides: tuple[int, ...] | bool = True) -> None:
        self.trace = trace
        self.value = content if isinstance(content, Operand) else None
        self.concrete = None if isinstance(content, Operand) else content
        self.type = ArrayType(content.dtype, content.shape)
        self.strides = strides  # those that NumPy would give it; True for C order, and False if unknown
        self.is_argument = False
        self.is_counter = False  # a random generator's state, for which the furthest of several lanes is right
        self.layout_matters = False  # whether some array is a view of this one only thanks to its layout
        self.aliases: weakref.WeakKeyDictionary[Storage, Alias] | None = None
        self.why_unknown: Alias | None = None  # once one of those has been written
        self.read_only_if: Storage | None = None  # a bool, if it may stand for an array that cannot be written
        self.escapes: tuple[weakref.ref[object], ...] = ()  # the plain arrays that share `concrete`

    def open_aliases(self) -> dict[Storage, Alias]:
        """The storages that this one may be, apart from those of traces that have ended."""
        return {
            other: alias
            for other, alias in (self.aliases or {}).items()
            if other.trace.is_open or not alias.is_from_merge
        }


def record_alias(first: Storage, second: Storage, alias: Alias) -> None:
    """Record that two storages may be one."""
    for storage, other in ((first, second), (second, first)):
        if storage.aliases is None:
            storage.aliases = weakref.WeakKeyDictionary()
        storage.aliases[other] = alias


def record_maybe_aliases(old: Storage, new: Storage) -> None:
    """Record that NumPy may or may not let `new` share memory with `old`, as when it reshapes an unknown layout."""
    alias = Alias(user_source())
    for other in (old, *old.open_aliases()):
        record_alias(other, new, alias)


class Settings(NamedTuple):
    """What is decided before a call is traced. The traces of its transforms and loops share it."""

    packages: frozenset[str] = frozenset()  # installed packages whose code counts as the user's
    is_interpreted: bool = False  # whether this is a transform without `jit`, which is never compiled
    may_run_on_gpu: bool = False
    is_exported: bool = False  # to a file or a library, which has none of the caller's objects
    defers_masks: bool = False  # whether a mask that could be evaluated is left to the program; see `guesses.py`
    unrolls: Mapping[Source, str] = MappingProxyType({})  # the loops that must not be rolled, and why; likewise
    expects_proxies: bool = False  # whether the front end watches for its proxies from the start
    changing: frozenset[str] = frozenset()  # the paths of the numbers to trace; see `capture/numbers.py`
    committed: frozenset[str] = frozenset()  # the paths of the arguments that a failed check leaves as Python would


@dataclass(frozen=True)
class Unrolled:
    """One of the user's loops that was recorded step by step, so that the program has a copy of its body for each."""

    source: Source | None  # the loop's first line
    steps: int
    reason: str  # a clause to follow "because", such as "it has few steps"


class Snapshot(NamedTuple):
    """A value that the trace has taken from something that no guard can check, and that later calls therefore reuse."""

    source: Source | None
    origin: str  # such as "time.time()"
    kind: Literal["constant", "mutable", "random", "kept"]  # see `capture/snapshots.py`


@dataclass
class Findings:
    """What tracing a call finds out, for the code that finishes it. Nested traces add to their outermost one's."""

    is_repeated: bool  # whether what is recorded may run more than once: it is compiled, mapped or in a loop
    depends_on_layout: bool = False  # whether the program is right only for the arguments' present strides
    has_deferred_masks: bool = False
    reshaped: dict[int, object] = field(default_factory=dict)  # by id, the traced arrays whose `shape` was set
    unrolled: list[Unrolled] = field(default_factory=list)  # an inner loop has an entry for each time that it ran
    snapshots: dict[Snapshot, None] = field(default_factory=dict)  # an ordered set
    placeholders: list[object] = field(default_factory=list)  # what the text of each unknown value stands for
    invalidated: list[Storage] = field(default_factory=list)  # those that have got a `why_unknown`, in order
    libraries: set[str] = field(default_factory=set)  # those whose calls `routing.py` is catching
    front_end: object = None  # its own record of the call


class Knowledge:
    """Which values of one trace Python can be given. `concrete.py` works that out."""

    def __init__(self) -> None:
        self.origins: dict[Operand, Origin] = {}  # of the parameters
        self.known: dict[Operand, Array] = {}  # the values that have been revealed or evaluated
        self.unknowable: set[Operand] = set()
        self.params_examined = self.ops_examined = 0  # how much of the graph `unknowable` covers


class _Threads(threading.local):
    trace: Trace | None = None


_threads = _Threads()


def active() -> Trace | None:
    """The innermost trace that this thread is in."""
    return _threads.trace


def current() -> Trace:
    """The innermost trace, given that a traced array is being used."""
    if _threads.trace is None:
        raise _leak_error()
    return _threads.trace


class _Entering:
    """Makes a trace, or none, the thread's own for a while.

    This is no generator, since one that Ctrl-C left suspended would run its clean-up when it is collected, much later.
    """

    def __init__(self, trace: Trace | None) -> None:
        self.trace = trace

    def __enter__(self) -> None:
        self.previous, _threads.trace = _threads.trace, self.trace
        if self.trace:
            self.trace.is_open = True

    def __exit__(self, *_: object) -> None:
        _threads.trace = self.previous
        if self.trace:
            self.trace.is_open = False


def suspended() -> _Entering:
    """Around code that is no part of the thread's trace."""
    return _Entering(None)


def restore_active_on_exit() -> None:
    """When the innermost scope ends, return the thread to its present trace, even if Ctrl-C skipped an `__exit__`."""
    own = vars(_threads)  # this thread's attributes, whichever thread does the restoring
    on_exit(functools.partial(own.update, trace=active()))


class Trace(Builder):
    """Builds a graph. Inside another trace, the outer arrays that it touches become parameters.

    The trace of a whole call is given `settings`. Any other shares its parent's, and its findings.
    """

    runs_once = False  # whether what it records runs just once, each time that what its parent records does

    def __init__(self, settings: Settings | None = None) -> None:
        super().__init__()
        self.parent = parent = active()
        self.root: Trace = parent.root if parent else self
        if parent and settings is None:
            self.settings: Settings = parent.settings
            self.findings: Findings = parent.findings
        else:
            self.settings = settings or Settings()
            self.findings = Findings(is_repeated=not self.settings.is_interpreted)
        self.sizes: Sizes | None = self.parent.sizes if self.parent else None
        self.maps: int = parent.maps if parent else 0  # the number of vmaps that this is inside of
        self.in_rolled_loop: bool = parent.in_rolled_loop if parent else False
        # Whether some traced number would be a plain one in another trace: a changing one, or the index of such a loop.
        self.could_retrace: bool = parent.could_retrace if parent else bool(self.settings.changing)
        self.is_transformed = False  # whether a pass will change what this or an enclosing trace records
        self.knowledge = Knowledge()
        self.outer: dict[Storage, tuple[Value, Operand]] = {}  # what each outer storage held on entry, and holds now
        self.is_open = False  # whether its function is running
        self.in_numpy = False  # whether one of our NumPy functions is running, and not the user's code
        self._constants: dict[tuple[object, ...], Operand] = {}
        self.value_numbers = ValueNumbers(self.producers)
        self.bound_sizes: dict[
            tuple[int, Size | None, float], Size
        ] = {}  # by value number and limits; see `lengths.py`
        self._positions: dict[int, Operand] = {}  # by the value number of a mask

    def opened(self) -> _Entering:
        """Make this the thread's trace."""
        return _Entering(self)

    def numpy_submodule(self, module: object) -> object:
        """What the user's code gets for `np.random` or `np.polynomial`."""
        return module

    def note_read(self, instance: object, attribute: str) -> None:
        """Be told that an attribute of one of the user's objects is being read; "__dict__" stands for all."""

    def apply(self, primitive: Primitive, operands: Sequence[Operand], params: Params) -> Sequence[Operand]:
        if len(self.ops) >= MOST_OPERATIONS:
            raise TooLargeError(
                f"the trace has grown past {MOST_OPERATIONS:,} operations, because a loop or a recursion is recorded "
                "once for each step. Only `for` and `while` in your own code, with its source at hand, are rolled. "
                "Elsewhere, write the loop with ft.scan, which compiles its body once.",
                self.source,
            )
        if isinstance(params, CheckParams) and not params.commits and (arguments := self._to_commit()):
            operands = [*operands, *map(self.read, arguments.values())]
            params = replace_params(params, commits=tuple(arguments))
        if self.sizes and self.sizes.substitution:
            for x in operands:
                self.sizes.retype(x)
            if not primitive.binds_size:  # whose symbol is known to the function, and so must stay the same
                params = Resizer(self.sizes.resolve).params(params)
        return super().apply(primitive, operands, params)

    def _to_commit(self) -> dict[int, Storage]:
        return {} if self.is_transformed else self.root.committed()

    def bind(self, value: Operand, name: str, most: Size | None = None, least: float = 0) -> Size:
        """The int64 `value` as a size, for the rest of this trace. It is clamped to `least` and `most`."""
        symbol = Local(name, least, limit=None if most is None else most + 1)
        self.apply(sizing.bind_size, [value], BindParams(symbol=symbol))
        return symbol.size

    def positions(self, mask: Operand) -> Operand:
        """Where a mask with one axis holds. The length is a new symbol, unless the same mask was used before."""
        number = self.value_numbers.of(mask)
        if self._positions.get(number) not in self.producers:
            name = f"k{len(self._positions) + 1}" if self._positions else "k"
            count = self.bind(compaction.count_selected(self, mask), name, most=mask.shape[0])
            self._positions[number] = self.emit(compaction.nonzero, mask, size=count)
        return self._positions[number]

    def committed(self) -> dict[int, Storage]:
        """The arguments that `settings.committed` names, by their positions."""
        return {}

    def is_log(self, name: str) -> bool:
        """Whether the traced code never reads a variable of this name, but only adds to it, as by `+=` or `append`."""
        return False

    def is_input(self, x: object) -> bool:
        """Whether `x` is a traced array that a transform made for its function, in place of the caller's."""
        return False

    def input(self, type: ArrayType, name: str, origin: Origin) -> Value:
        """Add a parameter."""
        param = self.param(type, name)
        self.knowledge.origins[param] = origin
        return param

    def snapshot(self, array: Array) -> Operand:
        """What `array` holds now, as a constant. One that is the same nearly everywhere takes little memory."""
        array = np.asarray(array, array.dtype.newbyteorder("="))
        if not array.shape:
            return Constant(array.copy())
        if array.size == 0 or _is_uniform(array):
            return movement.full(self, ArrayType(array.dtype, array.shape), array.flat[0] if array.size else 0)
        if array.size >= _LARGE and (exceptions := _exceptions(array)) is not None:
            uniform = movement.full(self, ArrayType(array.dtype, array.shape), array.flat[array.size // 2])
            indices = [Constant(index) for index in exceptions]
            new, axes = Constant(array[exceptions]), tuple(range(array.ndim))
            return self.emit(indexing.scatter, uniform, new, *indices, axes=axes, combine=None)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = Constant(np.frombuffer(key[2], array.dtype).reshape(array.shape))
        return self._constants[key]

    def read(self, storage: Storage) -> Operand:
        """What `storage` holds at this point."""
        if storage.why_unknown:
            raise storage.why_unknown.error()
        if storage in self.outer:
            return self.outer[storage][1]
        if storage.concrete is not None and (storage.trace is self or not storage.trace.is_open):
            return self.snapshot(storage.concrete)
        if storage.trace is self:
            assert storage.value is not None
            return storage.value
        self._capture(storage)
        return self.outer[storage][1]

    def write(self, storage: Storage, value: Operand) -> None:
        """Replace what `storage` holds."""
        if storage.aliases:
            for other, alias in storage.open_aliases().items():
                if alias.same is None:
                    _invalidate(other, alias, self.findings)
        is_traced = storage.trace.is_open or storage in self.outer
        if not is_traced or any(escape() is not None for escape in storage.escapes):
            raise TracingError(
                "cannot write a traced value into an array that code outside the trace also holds, since that "
                "code would not see it. Write into a copy (`a = a.copy()`), or pass the array as an argument.",
                user_source(),
            )
        self.findings.depends_on_layout |= storage.layout_matters
        if storage.trace is self:
            storage.value, storage.concrete = value, None
        else:
            self.read(storage)
            self.outer[storage] = self.outer[storage][0], value

    def _capture(self, storage: Storage) -> None:
        """Make a parameter of an outer array, in this trace and in each one between it and the array's own."""
        if self.parent is None:
            raise _leak_error()
        self.adopt(storage, self.parent.read(storage))

    def adopt(
        self, storage: Storage, outside: Operand | None = None, what: str = "an array that a rule captures"
    ) -> None:
        """Give an outer storage a parameter. Without its value `outside`, errors call it `what`."""
        param = self.input(storage.type, "", Origin(what, outside=outside))
        self.outer[storage] = param, param


OUTSIDE = Trace()  # never open: it owns the plain arrays that a trace meets


def _is_uniform(array: Array) -> bool:
    """Whether all elements have the same bits. Comparing values would confuse 0.0 with -0.0, and fail for NaN."""
    if array.dtype.kind == "c":
        return _is_uniform(array.real) and _is_uniform(array.imag)
    bits = array.view(f"u{array.itemsize}")
    return bool(bits.flat[0] == bits.flat[-1] and bits.min() == bits.max())


def _exceptions(array: Array) -> tuple[Array, ...] | None:
    """Where a real array differs from its middle element, as a table does on its border. None if that is not rare."""
    if array.dtype.kind == "c":
        return None
    bits = array.view(f"u{array.itemsize}")
    differs = bits != bits.flat[array.size // 2]
    return np.nonzero(differs) if np.count_nonzero(differs) * _RARE <= array.size else None


def _invalidate(storage: Storage, alias: Alias, findings: Findings) -> None:
    """Make it an error to read `storage`, since one that it may share memory with has been written."""
    if not storage.why_unknown:
        findings.invalidated.append(storage)
    storage.why_unknown = alias
    if storage.is_argument:
        raise alias.error()


def _leak_error() -> TracingError:
    return TracingError(
        "a traced array is used outside the trace that made it. It was stored somewhere (a list, a global) or "
        "handed to another thread while its function was being traced, and has no value. Return it instead.",
        user_source(),
    )
