"""Graphs from the tables of a file's header, which may be damaged or hostile.

Every field is checked for its type and range, and every operation goes through its primitive's typing
rule, which proves that it stays inside its arrays. With sizes that vary, `ir.varying.safety_conditions`
says what is left to check on each call, and `guards` tests the rest while the program runs.
"""

import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from fusetrace.ir.builder import Builder, types_of
from fusetrace.ir.custom_rules import CustomParams, Lazy, Rules
from fusetrace.ir.errors import Source
from fusetrace.ir.files.close_rules import missing
from fusetrace.ir.files.fields import entry, expect, integer, items, typed
from fusetrace.ir.files.guards import guarded_operands
from fusetrace.ir.files.recipes import decode_recipe
from fusetrace.ir.files.sizes import decode_size
from fusetrace.ir.foreign import fft, linalg, sparse_solve, special  # noqa: F401 (they register their primitives)
from fusetrace.ir.forking import cached_property
from fusetrace.ir.graph import PRIMITIVES, Constant, Graph, Op, Operand, Primitive
from fusetrace.ir.ops.contraction import Labels
from fusetrace.ir.ops.convolution import Sweep
from fusetrace.ir.ops.indexing import Span
from fusetrace.ir.regions import cond, custom, loop, scan  # noqa: F401 (they register their primitives)
from fusetrace.ir.scopes import Local
from fusetrace.ir.sizes import Shape, Size, Symbol, bounds_of, terms_of
from fusetrace.ir.types import LARGEST, Array, ArrayType, DType, dtype_named

MOST_AXES = 64
_DEEPEST, _MOST_OPERATIONS, _MOST_TERMS = 48, 2**22, 2**10
_NEVER_STORED = ("custom_tangent", "kernel", "callback", "draw")
_NO_VMAP = "this imported function had a vmap rule, which a file cannot hold. Apply vmap before exporting it."


class Reader:
    """Reads the `graphs` of a header. What fails raises `FormatError`, or whatever Python makes of nonsense."""

    def __init__(self, header: dict[str, Any], symbols: list[Symbol], data: Array) -> None:
        self.symbols, self.data = symbols, data
        self.graphs: list[Graph] = []
        self._extents: dict[Graph, tuple[int, int]] = {}  # its depth, and its operations with every region inlined
        self.constants = [self._constant(*stored) for stored in items(header.get("constants", []))]
        self.sources = [self._source(*stored) for stored in items(header.get("sources", []))]
        self.rules = [self._rules(*stored) for stored in items(header.get("rules", []))]
        for stored in items(header.get("graphs", [])):
            self.graphs.append(self._graph(**stored))
        for graph in self.graphs:  # only now, since a rule may refer to a later graph
            for op in graph.ops:
                if op.primitive is custom.custom_call:
                    _check_rules(op)

    def size(self, stored: Any) -> Size:
        """A size, which may be negative."""
        terms = items(stored["terms"]) if isinstance(stored, dict) else typed(stored, int)
        return decode_size(terms, self.symbols, limited=True)

    def type(self, dtype: Any, shape: Any) -> ArrayType:
        """The type of an array."""
        return ArrayType(_dtype(dtype), self._shape(shape))

    def _shape(self, stored: Any) -> Shape:
        return _sane(tuple(map(self.size, items(stored, MOST_AXES))))

    def _local(self, position: Any) -> Symbol:
        expect(isinstance(symbol := entry(self.symbols, position), Local), "it binds the size of an argument")
        return symbol

    def _sweep(self, stored: Any) -> Sweep:
        count, before, after = map(self.size, items(stored)[:3])
        return Sweep(count, before, after, *[integer(n, 1, 2**20) for n in stored[3:]])

    def _constant(self, dtype: Any, shape: Any, offset: Any) -> Constant:
        dtype, shape = _dtype(dtype), _sane(tuple(map(integer, items(shape, MOST_AXES))))
        end = integer(offset) + math.prod(shape) * dtype.itemsize
        expect(end <= len(self.data), "a constant lies outside the file")
        expect(offset % dtype.alignment == 0, "a constant is not aligned")  # a complex one is aligned as its parts are
        return Constant(np.ndarray(shape, dtype, self.data[offset:end]))

    def _source(self, file: Any, line: Any) -> Source:
        # In angle brackets it is no path, so an error message never quotes a file of the reader's.
        return Source(f"<{typed(file, str).strip('<>')}>", integer(line))

    def _rules(self, arguments: Any, results: Any, jvp: Any, vjp: Any, has_vmap: Any) -> Rules:
        def rule(stored: Any) -> Lazy | None:
            if isinstance(stored, str):
                return functools.partial(missing, stored)
            return None if stored is None else functools.partial(entry, self.graphs, stored)

        vmap = functools.partial(missing, _NO_VMAP) if typed(has_vmap, bool) else None
        return Rules(integer(arguments), integer(results), rule(jvp), rule(vjp), vmap, object())

    def _graph(self, name: Any, params: Any, ops: Any, outputs: Any) -> Graph:
        b = Builder()
        values: list[Operand] = [b.param(self.type(*type), typed(name, str)) for name, *type in items(params)]

        def operands(stored: Any) -> list[Operand]:
            return [entry(values, n) if typed(n, int) >= 0 else entry(self.constants, -1 - n) for n in items(stored)]

        for kind, xs, given, source in items(ops):
            primitive = _primitive(kind)
            b.source = None if source is None else entry(self.sources, source)
            read = {key: self._param_readers[key](stored) for key, stored in typed(given, dict).items()}
            op = Op.of(primitive, operands(xs), primitive.params_type(**read), b.source)
            for result in b.apply(primitive, guarded_operands(b, op), op.params):
                _sane(result.shape)
                values.append(result)
        graph = b.finish(typed(name, str), operands(outputs))
        regions = [self._extents[region] for op in graph.ops for region in op.regions]
        depth, count = 1 + max((d for d, _ in regions), default=0), len(graph.ops) + sum(n for _, n in regions)
        expect(depth <= _DEEPEST and count <= _MOST_OPERATIONS, "its graphs are nested too deeply, or too large")
        self._extents[graph] = depth, count
        return graph

    @cached_property
    def _param_readers(self) -> dict[str, Callable[[Any], Any]]:
        """How to read each parameter. A name has the same type in every primitive that has it."""

        def axes(stored: Any) -> tuple[int, ...]:
            return tuple(map(integer, items(stored, MOST_AXES)))

        def part(stored: Any) -> Span | Size:
            return Span(*map(self.size, stored)) if isinstance(stored, list) else self.size(stored)  # type: ignore[arg-type]

        kinds: dict[str, Callable[[Any], Any]] = {
            "size length count": self.size,
            "shape": self._shape,
            "symbol": self._local,
            "index": lambda stored: None if stored is None else self._local(stored),
            "axis constants carries maps step dilation": integer,
            "max_steps": lambda stored: None if stored is None else integer(stored),
            "axes": axes,
            "labels": lambda stored: Labels(*map(axes, items(stored))),
            "window": lambda stored: tuple(map(part, items(stored, MOST_AXES))),
            "sweeps": lambda stored: tuple(map(self._sweep, items(stored, MOST_AXES))),
            "dtype": _dtype,
            "raises": lambda stored: decode_recipe(stored, _dtype),
            "reverse": lambda stored: typed(stored, bool),
            "error message norm name": lambda stored: typed(stored, str),
            "combine": lambda stored: None if stored is None else typed(stored, str),
            "body if_true if_false": functools.partial(entry, self.graphs),
            "rules": functools.partial(entry, self.rules),
        }
        return {name: read for names, read in kinds.items() for name in names.split()}


def _primitive(name: str) -> Primitive:
    found: Primitive | None = None if name in _NEVER_STORED else PRIMITIVES.get(name)
    if str(name).startswith(special.PREFIX):
        expect(importlib.util.find_spec("scipy") is not None, f"it calls {name!r:.40}, and SciPy is not installed")
        found = special.stored_function(name)
    expect(found is not None, f"it has an unknown operation {name!r:.40}")
    assert found
    return found


def _dtype(name: Any) -> DType:
    dtype = dtype_named(name)
    expect(dtype is not None, f"it has an unknown dtype {name!r:.40}")
    return cast(DType, dtype)


def _sane(shape: Shape) -> Shape:
    """`shape`, unless working with it could exhaust time or memory."""
    bounds = [bounds_of(size) for size in shape]
    expect(len(shape) <= MOST_AXES and all(high >= 0 for _, high in bounds), "a shape is negative or too long")
    expect(math.prod(max(low, 1) for low, _ in bounds) <= LARGEST // 8, "it declares an array of absurd size")
    expect(math.prod(len(terms_of(size)) or 1 for size in shape) <= _MOST_TERMS, "a shape is too intricate")
    return shape


def _check_rules(op: Op) -> None:
    rules = CustomParams.of(op).rules
    operands, results = types_of(op.operands), types_of(op.results)
    expect(rules.arguments <= len(operands) and rules.results <= len(results), "a rule does not fit its function")
    arguments, results = operands[: rules.arguments], results[: rules.results]
    for rule, params, outputs in ((rules.jvp, arguments, results), (rules.vjp, results * 2, arguments)):
        if rule and getattr(rule, "func", None) is not missing:
            found = types_of(rule().params), types_of(rule().outputs)
            expect(found == (operands + params, outputs), "a rule does not fit its function")
