"""`load_library`, which calls a compiled library from Python."""

import ctypes
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fusetrace import random
from fusetrace._export import files, trees
from fusetrace._export.signature import Call, Leaf, Signature, choose
from fusetrace.ir.errors import InvalidTypeError, InvalidValueError, OutOfMemoryError
from fusetrace.ir.files.fields import expect
from fusetrace.ir.files.reader import Reader
from fusetrace.ir.files.sizes import decode_symbols
from fusetrace.ir.ops import checks
from fusetrace.ir.sizes import substitute
from fusetrace.ir.types import Array, is_half
from fusetrace.ir.varying import Values, solve
from fusetrace.runtime.library import linking
from fusetrace.runtime.overlap import find_overlap
from fusetrace.tracer.array import in_form
from fusetrace.tracer.sources import user_source

VERSION = 3  # of the description that a library holds. Version 3 added several functions and the weights file
_FIRST_CAPACITY = 2**20  # elements, for an output whose length depends on data


def load_library(path: files.Path, weights: files.Path | None = None) -> "LoadedLibrary":
    """Load a shared library that `compile_library` wrote. It is machine code, so load only one that you trust.

    If it has a weights file, that is loaded too: from where it was written beside the library, or from `weights`.
    """
    with files.naming(path):
        description = json.loads(linking.read_description(Path(path)))
        expect(description["version"] <= VERSION, "it is from a newer fusetrace. Upgrade to load it")
        code = _Code(os.fspath(path), linking.open_anew(Path(path)), description["name"], description["errors"])
        functions = {key: _function(code, key, stored) for key, stored in description.get("functions", {}).items()}
        library = LoadedFunctions(code.path, functions) if functions else _function(code, None, description)
    if description.get("weights"):
        code.load(Path(path).parent / description["weights"] if weights is None else weights)
    elif weights is not None:
        raise InvalidValueError(f"{code.path} holds its own weights, and takes no file of them", user_source())
    return library


class _Code(NamedTuple):
    """A library in memory. `errors` has the name of the exception for each of its checks."""

    path: str
    library: ctypes.CDLL
    name: str
    errors: list[str]

    def explain(self, status: int) -> str:
        function = self.library[f"{self.name}_error"]
        function.restype = ctypes.c_char_p
        return bytes(function(status)).decode(errors="replace")

    def load(self, weights: files.Path) -> None:
        os.stat(weights)  # which raises what users expect for a missing file
        if status := self.library[f"{self.name}_load"](os.fsencode(weights)):
            message = f"cannot load {os.fspath(weights)} for {self.path}: {self.explain(status)}"
            raise InvalidValueError(message, user_source())

    def failure(self, status: int) -> BaseException:
        from fusetrace.codegen.llvm.abi import Status

        message = self.explain(status)
        if status >= Status.FIRST_CHECK:
            return checks.named_failure(self.errors[status - Status.FIRST_CHECK], message, user_source())
        return (OutOfMemoryError if status == Status.NO_MEMORY else InvalidValueError)(message, user_source())


def symbol_of(name: str, key: str | None) -> str:
    """The C name of the function `key` of a library, or of its only function."""
    return name if key is None else f"{name}_{key}"


def _function(code: _Code, key: str | None, stored: dict[str, Any]) -> "LoadedLibrary":
    reader = Reader({}, decode_symbols(stored["symbols"]), np.empty(0, np.uint8))
    return LoadedLibrary(code, symbol_of(code.name, key), Signature.load(stored["signature"], reader))


class LoadedLibrary:
    """What `load_library` returns. It is called as an imported function is, but cannot be transformed.

    For a library with several functions, each is an attribute that is called so.
    """

    def __init__(self, code: _Code, symbol: str, signature: Signature) -> None:
        self._code, self._path, self._signature, self._function = code, code.path, signature, code.library[symbol]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> "LoadedLibrary": ...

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
            raise self._code.failure(status)
        return [output.result() for output in outputs]

    def _call(self, arrays: list[Array], outputs: list["_Output"], sizes: list[int]) -> int:
        """The status of a call. If an output needs more room, the call is undone and made again."""
        from fusetrace.codegen.llvm.abi import Status

        signature, state = self._signature, [random._default._state] * self._signature.draws
        may_repeat = any(leaf.depends_on_data for leaf in signature.outputs)
        written = [arrays[n] for n in signature.written] + state
        before = [(x, x.copy()) for x in written] if may_repeat else []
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


class LoadedFunctions(LoadedLibrary):
    """A library with several functions, which are its attributes."""

    def __init__(self, path: str, functions: dict[str, LoadedLibrary]) -> None:
        self._path, self._functions = path, functions
        vars(self).update(functions)

    @property
    def signatures(self) -> list[str]:
        """The name of each function, and the call that it takes."""
        return [f"{key}: {function._signature}" for key, function in self._functions.items()]

    def __repr__(self) -> str:
        return f"<functions from {self._path}: {'; '.join(self.signatures)}>"

    def _run(self, call: Call) -> list[Array]:
        message = f"{self._path} has several functions. Call one of its attributes: {', '.join(self._functions)}"
        raise InvalidTypeError(message, user_source())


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
    bits = array.view(np.uint16) if is_half(array.dtype) else array
    return np.ctypeslib.as_ctypes_type(bits.dtype)(bits.item())
