"""Traces a function apart from the trace that it is called in, and carries its results and effects out.

A pass needs a closed, pure graph, and a Python function is neither. So the outer arrays that the function touches
become parameters, and whatever it writes or assigns becomes a result:

    def f(x):                  graph (x, total) -> (y, new_total)
        total[...] += x
        return x * 2

A transform makes a `Call`, gives the function its inputs with `enter`, and traces it with `run`. It then takes the
graph from `whole`, emits a changed version into the outer trace, and hands the extra results to `commit`.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeGuard, TypeVar

from fusetrace.ir.builder import cut
from fusetrace.ir.errors import InvalidTypeError, TracingError
from fusetrace.ir.graph import Graph, Operand, Operands
from fusetrace.ir.types import ArrayType
from fusetrace.tracer.array import Form, Tracer, new
from fusetrace.tracer.capture.call_trace import adopted
from fusetrace.tracer.capture.reach import Record, reach
from fusetrace.tracer.control_flow.frame import converted
from fusetrace.tracer.control_flow.sequences import expand_all
from fusetrace.tracer.numpy.base import is_python_number, lift
from fusetrace.tracer.numpy.dispatch import UnsupportedError
from fusetrace.tracer.numpy.typed import ArrayLike
from fusetrace.tracer.region_trace import Body
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import Origin, Storage, current
from fusetrace.tracer.trees.containers import Kind
from fusetrace.tracer.trees.structure import FloatAttribute, Structure, flatten, is_array

T = TypeVar("T")


def is_numeric(leaf: object) -> TypeGuard[ArrayLike]:
    """Whether a leaf is an array or a Python number."""
    return is_array(leaf) or is_python_number(leaf)


def as_traced(leaf: object, what: str) -> Tracer:
    """A numeric leaf as a traced array. A Python number stays weakly typed."""
    try:
        if is_numeric(leaf):
            x = lift(leaf)
            return new(x.read(), form="python") if x is not leaf and is_python_number(leaf) else x
    except UnsupportedError:
        pass
    raise InvalidTypeError(f"{what} must hold only numbers and numeric arrays, not {leaf!r}", user_source())


def like(value: Operand, form: Form) -> Tracer:
    """A new array with `value`, of the given form if it has no axes."""
    x: Tracer = new(value, form="array" if value.shape else form)
    return x


def _dies_with_trace(obj: object) -> bool:
    """Whether `obj` would stay in a tree's structure, and be of no use there once the current trace ends."""
    return isinstance(obj, FloatAttribute) and obj.storage.trace is current()


@dataclass
class Packed:
    """A tree, as the values of its arrays and all that it takes to make another like it."""

    structure: Structure
    leaves: list[object]
    forms: list[Form | None]  # None for a leaf that is not among the values
    values: list[Operand]

    @classmethod
    def of(cls, tree: object, is_value: Callable[[object], bool] = is_numeric) -> "Packed":
        """Take `tree` apart, as it is now."""
        leaves, structure = flatten(tree, _dies_with_trace)
        return cls.of_leaves(leaves, structure, is_value)

    @classmethod
    def of_leaves(
        cls, leaves: list[object], structure: Structure, is_value: Callable[[object], bool] = is_numeric
    ) -> "Packed":
        """The same, for a tree that is apart already."""
        traced = [as_traced(leaf, "a result") if is_value(leaf) else None for leaf in leaves]
        forms = [None if x is None else x.form for x in traced]
        return cls(structure, leaves, forms, [x.read() for x in traced if x is not None])

    def unpack(self, values: Operands, strong: bool = False) -> Any:
        """The tree with these values. If `strong`, Python numbers become NumPy scalars."""
        forms = ["scalar" if strong and form == "python" else form for form in self.forms if form]
        return self.filled(list(map(like, values, forms)))

    def filled(self, parts: Sequence[object], keep_others: bool = True) -> object:
        """The tree with anything in place of its values. Its other leaves stay, or become None."""
        given = iter(parts)
        others = self.leaves if keep_others else [None] * len(self.leaves)
        return self.structure.build(next(given) if form else other for other, form in zip(others, self.forms))


class Effect(NamedTuple):
    """A write or an assignment that a call makes for its caller. `commit` carries it out, given the outer `values`."""

    values: list[Operand]
    commit: Callable[[Operands], None]
    input: int | None = None  # the input that it replaces
    is_counter: bool = False


class Call(Body):
    """One call of a function. Its graph gives the results, and then the values of its `effects`."""

    runs_once = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.sources: list[Tracer] = []  # the caller's array for each input
        self.effects: list[Effect] = []
        self._originals: dict[int, object] = {}  # by the id of each container that `substitute` copied

    def enter(self, leaf: Tracer, origin: Origin, axis: int | None = None) -> Tracer:
        """The input that stands for one of the caller's arrays, or for its slices along `axis`."""
        self.sources.append(leaf)
        kept = [n for n in range(leaf.ndim) if n != axis]
        x = self.parameter(
            ArrayType(leaf.dtype, tuple(leaf.array_type.shape[n] for n in kept)),
            leaf.form if axis is None else "scalar",
            origin,
        )
        if leaf.varies:
            x.storage.strides = leaf.is_whole and axis in (None, 0)
        else:
            layout = leaf.layout()
            x.storage.strides = False if layout is None else tuple(layout.strides[n] for n in kept)
        x.writeable, x.storage.is_argument = leaf.writeable, True
        return x

    def substitute(self, tree: object, structure: Structure, leaves: Sequence[object]) -> Any:
        """A copy of `tree` with other leaves. What the function assigns in it will reach `tree`."""
        copy = structure.build(iter(leaves))
        stack = [(tree, copy, structure)]
        while stack:
            original, twin, part = stack.pop()
            if part.kind is not None:
                self._originals[id(twin)] = original
                stack += zip(part.kind.entries(original).values(), part.kind.entries(twin).values(), part.children)
        return copy

    def run(
        self,
        function: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        pack: Callable[[object], T],
    ) -> T:
        """Trace the call, and return `pack` of its result."""
        function = adopted(function)
        _, records = reach([function, *args, *kwargs.values()])
        with self.opened():
            result = converted(function)(*args, **kwargs)
            expand_all(result)
            packed = pack(result)
            self.effects = [*self._writes(), *self._assignments(records)]
        return packed

    def whole(self, results: Operands, more: Sequence[Storage] = ()) -> tuple[Graph, list[Operand]]:
        """The graph and its operands: the inputs, then the outer arrays that it touches, and `more`."""
        trace, storages = current(), list(dict.fromkeys([*self.outer, *more]))
        trace.source = user_source()
        outer_params, _ = self.ends(storages)
        changes = [value for effect in self.effects for value in effect.values]
        graph = self.graph([param for param, _ in self.inputs] + outer_params, [*results, *changes])
        return graph, [x.read() for x in self.sources] + [trace.read(storage) for storage in storages]

    def commit(self, values: Operands) -> None:
        """Make the effects happen, given their values."""
        for effect, own in zip(self.effects, cut(values, *[len(effect.values) for effect in self.effects])):
            effect.commit(own)

    def _writes(self) -> Iterator[Effect]:
        """An effect for each input and each outer array that the function wrote to."""
        shared = [x.storage for x in self.sources] + list(self.outer)
        changed = [n for n, (param, x) in enumerate(self.inputs) if x.storage.value is not param]
        written = [shared[n] for n in changed] + list(self.written())
        if any(shared.count(storage) > 1 for storage in written):
            message = (
                f"{self.name} writes to an array that it gets twice, as two arguments or as one that it also captures."
            )
            raise TracingError(f"{message} A transform treats them as separate, so pass a copy.", user_source())
        for n in changed:
            yield Effect([self.inputs[n][1].read()], partial(_write_array, self.sources[n]), n)
        for storage in self.written():
            yield Effect([self.outer[storage][1]], partial(_write_storage, storage), None, storage.is_counter)

    def _assignments(self, records: Sequence[Record]) -> Iterator[Effect]:
        """An effect for each entry of a reachable container that the function assigned to."""
        positions = {id(x): n for n, (_, x) in enumerate(self.inputs)}
        for record in records:
            obj, kind, before = record
            now = record.now()
            original = self._originals.get(id(obj), obj)
            if original is not obj and now.keys() != before.keys():
                raise TracingError(
                    f"{self.name} adds or removes entries of a {type(obj).__name__} that it is given", user_source()
                )
            for key, value in now.items():
                if key in before and value is before[key]:
                    continue
                packed = Packed.of(value, self._is_inner)
                if packed.values or original is not obj:
                    commit = partial(_assign, kind, original, key, packed)
                    yield Effect(packed.values, commit, positions.get(id(before.get(key))))

    def _is_inner(self, leaf: object) -> bool:
        return isinstance(leaf, Tracer) and leaf.storage.trace is self and not leaf.is_concrete


def _write_array(array: Tracer, values: Operands) -> None:
    array.write(values[0])


def _write_storage(storage: Storage, values: Operands) -> None:
    current().write(storage, values[0])


def _assign(kind: Kind, container: object, key: Hashable, packed: Packed, values: Operands) -> None:
    kind.put(container, key, packed.unpack(values))
