"""How the calls of an exported function or a library map to its flat inputs and outputs."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fusetrace._export import trees
from fusetrace._export.trees import Node
from fusetrace.ir.errors import InvalidValueError
from fusetrace.ir.files.fields import entry, expect, integer, items, typed
from fusetrace.ir.files.reader import Reader
from fusetrace.ir.files.writer import Writer
from fusetrace.ir.scopes import locals_in
from fusetrace.ir.sizes import Size, Symbol, symbols_of
from fusetrace.ir.types import ArrayType, canonical, dtype_kind, is_inexact
from fusetrace.ir.varying import describe_conditions, fit, solve, symbols_in
from fusetrace.tracer.array import PYTHON_TYPES, Form, Tracer
from fusetrace.tracer.capture.inputs import import_array, is_foreign_array, why_untraceable
from fusetrace.tracer.sizes import example_of
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trees.structure import flatten, is_array

T = TypeVar("T")
Call = tuple[tuple[Any, ...], dict[str, Any]]
_FORMS: list[Form] = ["array", "scalar", "python"]


class Leaf(NamedTuple):
    """An input or an output."""

    path: str  # as the user's code would reach it
    form: Form
    type: ArrayType

    @property
    def name(self) -> str:
        """The path, dotted."""
        return re.sub(r"\W+", ".", self.path).strip(".")

    @property
    def is_by_value(self) -> bool:
        """Whether C passes the number itself. A complex one goes by pointer, on which C and C++ agree."""
        return self.form != "array" and self.type.dtype.kind != "c"

    @property
    def depends_on_data(self) -> bool:
        """Whether only the run tells its shape."""
        return bool(locals_in(self.type.shape))

    def __str__(self) -> str:
        is_python = self.form == "python" and is_inexact(self.type.dtype)
        return PYTHON_TYPES[dtype_kind(self.type.dtype)].__name__ if is_python else str(self.type)


@dataclass
class Signature:
    """The graph takes the `inputs`, and gives the `outputs` and then the new values of the `written` inputs.

    If it `draws`, a generator's state is one more parameter, and one more output.
    """

    name: str
    arguments: Node  # of the pair (args, kwargs)
    results: Node
    inputs: list[Leaf]
    outputs: list[Leaf]
    written: list[int]
    draws: bool
    sizes: dict[str, Size]  # those that a C caller passes
    conditions: list[Size]

    @property
    def symbols(self) -> list[Symbol]:
        """The symbols of the sizes that vary."""
        return symbols_in(leaf.type.shape for leaf in self.inputs)

    @property
    def all_written(self) -> list[int]:
        """The written parameters of the graph, a generator's state included."""
        return self.written + [len(self.inputs)] * self.draws

    @property
    def axes(self) -> list[Size]:
        """The sizes of all inputs, end to end."""
        return [size for leaf in self.inputs for size in leaf.type.shape]

    @property
    def is_solvable(self) -> bool:
        """Whether every symbol follows from the inputs' shapes, and from the `sizes`."""
        known = (solve(sizes, [1] * len(sizes)) for sizes in (self.axes, list(self.sizes.values())))
        return all(values.keys() == set(self.symbols) for values in known)

    def leaves_of(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any] | None:
        """The inputs of a call, if it fits."""
        leaves, structure = flatten((tuple(args), kwargs))
        found: dict[int, Any] = {}
        if not trees.match(self.arguments, structure, iter(leaves), found):
            return None
        given = [as_input(found[n]) for n in range(len(self.inputs))]
        return given if self.accepts(given) else None

    def accepts(self, given: Sequence[Any]) -> bool:
        """Whether these inputs have the right types. Sizes that have no value yet are not looked at."""
        types = list(map(type_of, given))
        if not all(x and (x.dtype, x.ndim) == (y.type.dtype, y.type.ndim) for x, y in zip(types, self.inputs)):
            return False
        actual: list[Any] = [example_of(size) for x in types if x for size in x.shape]
        if None in actual:
            return all(a == size or not isinstance(size, int) for a, size in zip(actual, self.axes))
        return fit(self.axes, actual, self.conditions) is not None

    def __str__(self) -> str:
        inputs = [f"{leaf}{' (written)' * (n in self.written)}" for n, leaf in enumerate(self.inputs)]
        results = trees.show(self.results, list(map(str, self.outputs)))
        conditions = describe_conditions(self.symbols, self.conditions)
        return f"{self.name}({_show_call(self.arguments, inputs)}) -> {results}{conditions}"

    def store(self, writer: Writer) -> dict[str, Any]:
        """This as JSON."""
        inputs, outputs = (
            [[leaf.path, _FORMS.index(leaf.form), *writer.param(tuple(leaf.type))] for leaf in leaves]
            for leaves in (self.inputs, self.outputs)
        )
        sizes = {name: writer.param(size) for name, size in self.sizes.items()}
        conditions = writer.param(tuple(self.conditions))
        return vars(self) | {"inputs": inputs, "outputs": outputs, "sizes": sizes, "conditions": conditions}

    @classmethod
    def load(cls, stored: dict[str, Any], reader: Reader) -> "Signature":
        """The inverse of `store`, for JSON that may be damaged."""
        inputs, outputs = (
            [Leaf(typed(path, str), entry(_FORMS, form), reader.type(*type)) for path, form, *type in items(leaves)]
            for leaves in (stored["inputs"], stored["outputs"])
        )
        signature = cls(
            typed(stored["name"], str),
            trees.checked(stored["arguments"], len(inputs)),
            trees.checked(stored["results"], len(outputs)),
            inputs,
            outputs,
            [integer(n, 0, len(inputs) - 1) for n in items(stored["written"])],
            typed(stored["draws"], bool),
            {name: reader.size(size) for name, size in typed(stored["sizes"], dict).items()},
            list(map(reader.size, items(stored["conditions"]))),
        )
        signature._check()
        return signature

    def _check(self) -> None:
        (kind, _, ((_, args), (_, kwargs))), leaves = self.arguments, self.inputs + self.outputs
        expect((kind, args[0], kwargs[0]) == ("tuple", "tuple", "dict"), "its arguments are not those of a call")
        expect(sorted(trees.positions(self.arguments)) == list(range(len(self.inputs))), "an input has no place")
        expect(all(x.form == "array" or not x.type.shape for x in leaves), "a scalar has axes")
        numbers = [np.dtype(number) for number in PYTHON_TYPES.values()]
        expect(all(x.form != "python" or x.type.dtype in numbers for x in leaves), "bad type")
        is_array = all(self.inputs[n].form == "array" for n in self.written)
        expect(is_array and len(set(self.written)) == len(self.written), "it writes to what it cannot")
        fixed = [size for x in self.outputs if not x.depends_on_data for size in x.type.shape]
        is_bound = set().union(*map(symbols_of, [*self.conditions, *self.sizes.values(), *fixed])) <= set(self.symbols)
        expect(not any(x.depends_on_data for x in self.inputs), "an input has a size that the function binds")
        expect(is_bound and self.is_solvable, "a size does not follow from the inputs")


def as_input(leaf: Any) -> Any:
    """A leaf, with another library's array as an ndarray."""
    return import_array(leaf) if not is_array(leaf) and is_foreign_array(leaf) else leaf


def type_of(leaf: Any) -> ArrayType | None:
    """The type of a leaf that can be an input."""
    if isinstance(leaf, Tracer):
        return leaf.array_type
    if type(leaf) in (float, complex) or (is_array(leaf) and not why_untraceable(leaf)):
        return ArrayType(canonical(np.asarray(leaf).dtype), np.shape(leaf))
    return None


def readings(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Call]:
    """A call as it is given, and then unpacked if it is a tuple of arguments, a dict of keywords, or both."""
    yield args, kwargs
    match args if not kwargs else None:
        case (tuple() | list() as positional,):
            yield tuple(positional), {}
        case (dict() as keywords,) if all(isinstance(key, str) for key in keywords):
            yield (), keywords
        case (tuple() | list() as positional, dict() as keywords) if all(isinstance(key, str) for key in keywords):
            yield tuple(positional), keywords


def choose(options: Sequence[T], signature_of: Callable[[T], Signature], call: Call, where: str) -> tuple[T, list[Any]]:
    """The first option that the call fits, and its inputs."""
    for args, kwargs in readings(*call):
        for option in options:
            if (leaves := signature_of(option).leaves_of(args, kwargs)) is not None:
                return option, leaves
    leaves, structure = flatten(call)
    words = [str(type_of(as_input(leaf)) or repr(leaf)[:60]) for leaf in leaves]
    given = _show_call(trees.describe(structure, (["array", n] for n in range(len(leaves)))), words)
    listed = "".join(f"\n  {signature_of(option)}" for option in options)
    raise InvalidValueError(f"the arguments ({given}) fit no signature in {where}, which has:{listed}", user_source())


def _show_call(node: Node, arrays: Sequence[str]) -> str:
    (_, args), (_, kwargs) = node[2]
    parts = [trees.show(child, arrays) for _, child in args[2]]
    return ", ".join(parts + [f"{key[1]}={trees.show(child, arrays)}" for key, child in kwargs[2]])
