"""`compile_library` and `load_library`."""

import ctypes
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fusetrace import random
from fusetrace._export import files, trees
from fusetrace._export.freeze import Frozen, freeze
from fusetrace._export.header import KEYWORDS, header
from fusetrace._export.signature import Call, Leaf, Signature, choose
from fusetrace._io.saving import replacing
from fusetrace.ir.errors import InvalidValueError, OutOfMemoryError
from fusetrace.ir.files.fields import expect
from fusetrace.ir.files.reader import Reader
from fusetrace.ir.files.sizes import decode_symbols, encode_symbols
from fusetrace.ir.files.writer import Writer
from fusetrace.ir.graph import Graph
from fusetrace.ir.ops import checks
from fusetrace.ir.ops.checks import CheckParams
from fusetrace.ir.passes.optimize import optimize
from fusetrace.ir.sizes import substitute
from fusetrace.ir.types import HALVES, Array
from fusetrace.ir.varying import Values, safety_conditions, solve
from fusetrace.runtime.library import linking
from fusetrace.runtime.overlap import find_overlap
from fusetrace.tracer.array import in_form
from fusetrace.tracer.sources import user_source

_VERSION = 2  # of the description that a library holds for `load_library`
_FIRST_CAPACITY = 2**20  # elements, for an output whose length depends on data


def compile_library(
    path: files.Path,
    fun: Callable[..., Any],
    /,
    *example_args: Any,
    name: str = "model",
    target: str = "native",
    shapeless: bool = False,
    **example_kwargs: Any,
) -> None:
    """Compile `fun` to a `.so`, `.a` or `.o` that needs only the C library, and write `name.h` beside it.

    The library holds the captured arrays, and exports the C functions `name` and `name_error`. An example
    argument may be a `Spec`. `target` is "native", an x86-64 level such as "x86-64-v3", or "aarch64".

        ft.compile_library("out/libmodel.so", predict, ft.Spec(("batch", 784), np.float32))
        # int model(const float *x, float *out0, int64_t batch);
    """
    _check_request(Path(path), name, target)
    write_library(Path(path), freeze(fun, example_args, example_kwargs, shapeless, with_rules=False), name, target)


def write_library(path: Path, frozen: Frozen, name: str, target: str) -> None:
    """Write the library and its header, or leave both old ones whole."""
    from fusetrace.codegen.target import by_name  # which loads LLVM
    from fusetrace.runtime.library.standalone import Interface, object_file

    _check_request(path, name, target)
    signature, graph, cpu = frozen.signature, optimize(frozen.graph), by_name(target)
    link = linking.linker(path, cpu.triple)
    interface = Interface(
        name,
        [leaf.is_by_value for leaf in signature.inputs],
        signature.all_written,
        list(signature.sizes.values()),
        [
            *signature.conditions,
            *safety_conditions([frozen.graph, *[g for op in frozen.graph.walk() for g in op.regions]]),
        ],
    )
    pieces = object_file(graph, interface, cpu, lambda compiled: _description(name, signature, compiled))
    with replacing(path.with_name(f"{name}.h")) as text, replacing(path) as binary:
        text.write_text(header(name, signature), encoding="ascii")
        link(pieces, binary)


def _check_request(path: Path, name: str, target: str) -> None:
    linking.kind_of(path)
    if not (isinstance(name, str) and isinstance(target, str)):
        raise InvalidValueError("name= and target= are the library's: pass the function's by position", user_source())
    is_taken = name in KEYWORDS or name.endswith("_t") or linking.is_in_c_library(name)
    if is_taken or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise InvalidValueError(f"name={name!r} must be a C identifier that C itself does not use", user_source())


def _description(name: str, signature: Signature, graph: Graph) -> bytes:
    errors = [CheckParams.of(op).error for op in graph.walk() if op.primitive is checks.check]
    writer = Writer(signature.symbols)
    stored = {"signature": signature.store(writer), "symbols": encode_symbols(writer.symbols)}
    return json.dumps({"version": _VERSION, "name": name, "errors": errors, **stored}).encode()


def load_library(path: files.Path) -> "LoadedLibrary":
    """Load a shared library that `compile_library` wrote. It is machine code, so load only one that you trust."""
    with files.naming(path):
        description = json.loads(linking.read_description(Path(path)))
        expect(description["version"] <= _VERSION, "it is from a newer fusetrace. Upgrade to load it")
        reader = Reader({}, decode_symbols(description["symbols"]), np.empty(0, np.uint8))
        signature, library = Signature.load(description["signature"], reader), linking.open_anew(Path(path))
        return LoadedLibrary(os.fspath(path), signature, library, description["name"], description["errors"])


class LoadedLibrary:
    """What `load_library` returns. It is called as an imported function is, but cannot be transformed."""

    def __init__(self, path: str, signature: Signature, library: ctypes.CDLL, name: str, errors: list[str]) -> None:
        self._path, self._signature, self._errors = path, signature, errors
        self._function, self._explain = library[name], library[f"{name}_error"]
        self._explain.restype = ctypes.c_char_p

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Array, ...]:
        """The arrays of the result, as a flat tuple."""
        return tuple(self._run((args, kwargs)))

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """The result, in the structure that the compiled function returned."""
        pairs = zip(self._run((args, kwargs)), self._signature.outputs)
        leaves = [in_form(x, leaf.form) for x, leaf in pairs]
        return trees.build(self._signature.results, leaves)

    @property
    def signatures(self) -> list[str]:
        """The one call that the library takes, as text."""
        return [str(self._signature)]

    def __repr__(self) -> str:
        return f"<function from {self._path}: {self._signature}>"

    def _run(self, call: Call) -> list[Array]:
        signature, given = choose([self._signature], lambda signature: signature, call, self._path)
        self._check_written(given)
        arrays = [np.require(x, leaf.type.dtype, ["C", "A", "E"]) for x, leaf in zip(given, signature.inputs)]
        values = solve(signature.axes, [size for x in arrays for size in x.shape])
        outputs = [_Output(leaf, values) for leaf in signature.outputs]
        status = self._call(arrays, outputs, [int(substitute(size, values)) for size in signature.sizes.values()])
        for n in signature.written:
            if arrays[n] is not given[n]:
                np.copyto(given[n], arrays[n])
        if status:
            raise self._failure(status)
        return [output.result() for output in outputs]

    def _call(self, arrays: list[Array], outputs: list["_Output"], sizes: list[int]) -> int:
        """The status of a call. If an output needs more room, the call is undone and made again."""
        from fusetrace.codegen.llvm.abi import Status

        signature, state = self._signature, [random._default._state] * self._signature.draws
        may_repeat = any(leaf.depends_on_data for leaf in signature.outputs)
        before = [(x, x.copy()) for x in [arrays[n] for n in signature.written] + state if may_repeat]
        while True:
            results = [argument for output in outputs for argument in output.arguments()]
            rest = [*map(_pointer, state), *map(ctypes.c_int64, sizes)]
            status: int = self._function(*map(_c_argument, arrays, signature.inputs), *results, *rest)
            if status != Status.NO_ROOM:
                return status
            for array, old in before:
                np.copyto(array, old)
            for output in outputs:
                output.grow()

    def _check_written(self, given: Sequence[Any]) -> None:
        written = self._signature.written
        if not all(isinstance(given[n], np.ndarray) and given[n].flags.writeable for n in written):
            raise InvalidValueError(f"{self._signature} writes to an argument that is read-only", user_source())
        if find_overlap(given, written):
            raise InvalidValueError(f"{self._signature} writes to an argument that overlaps another", user_source())

    def _failure(self, status: int) -> BaseException:
        from fusetrace.codegen.llvm.abi import Status

        message = self._explain(status).decode(errors="replace")
        if status >= Status.FIRST_CHECK:
            return checks.named_failure(self._errors[status - Status.FIRST_CHECK], message, user_source())
        return (OutOfMemoryError if status == Status.NO_MEMORY else InvalidValueError)(message, user_source())


class _Output:
    """The room for one output of a call."""

    def __init__(self, leaf: Leaf, values: Values) -> None:
        self.shape = np.zeros(leaf.type.ndim, np.int64) if leaf.depends_on_data else None  # which the call reports
        room = [_FIRST_CAPACITY] if leaf.depends_on_data else [int(substitute(n, values)) for n in leaf.type.shape]
        self.room = np.empty(room, leaf.type.dtype)

    def arguments(self) -> list[object]:
        if self.shape is None:
            return [_pointer(self.room)]
        return [_pointer(self.room), ctypes.c_int64(self.room.size), _pointer(self.shape)]

    def grow(self) -> None:
        if self.shape is not None:
            self.room = np.empty(self.shape.prod(), self.room.dtype)

    def result(self) -> Array:
        return self.room if self.shape is None else self.room[: self.shape.prod()].reshape(self.shape).copy()


def _pointer(array: Array) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)


def _c_argument(array: Array, leaf: Leaf) -> Any:
    if not leaf.is_by_value:
        return _pointer(array)
    bits = array.view(np.uint16) if array.dtype in HALVES else array
    return np.ctypeslib.as_ctypes_type(bits.dtype)(bits.item())
