"""The ufuncs of `scipy.special` as elementwise primitives, which compiled code runs by SciPy's own loops.

There is a primitive for each loop and each of its outputs, such as `scipy.special.jv.dd_d.0`. They are made on demand,
since SciPy is not a dependency, and so are not in `PRIMITIVES`.
"""

from __future__ import annotations

import functools
import importlib

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.errors import InvalidValueError
from fusetrace.ir.foreign.slopes import ONLY_REAL, slopes_of
from fusetrace.ir.graph import Constant, Operand, Operands
from fusetrace.ir.ops import movement
from fusetrace.ir.ops.elementwise import ALL, Elementwise, Partial, Term, cast
from fusetrace.ir.types import Array, DType, is_supported, part_dtype

PREFIX = "scipy.special."
_HOME = "scipy.special._ufuncs"  # which also has those behind the functions that are written in Python


def ufunc_named(path: str) -> np.ufunc:
    """The ufunc with this dotted name."""
    module, _, name = path.rpartition(".")
    ufunc: np.ufunc = getattr(importlib.import_module(module), name)
    return ufunc


class SpecialFunction(Elementwise):
    """One `output` of the loop for `types`. The back end asks for one `part` at a time, with operands in parts too."""

    def __init__(self, ufunc: str, types: str, output: int, part: int | None) -> None:
        self.ufunc, self.types, self.output, self.part, self.path = ufunc, types, output, part, f"{_HOME}.{ufunc}"
        inputs, outputs = types.split("->")
        self.inputs, self.dtype = [np.dtype(code) for code in inputs], np.dtype(outputs[output])
        self.name = ".".join(
            [PREFIX + ufunc, types.replace("->", "_"), str(output), *([] if part is None else [str(part)])]
        )
        self.kinds, self.cost = ALL, 400
        self.operands = self.inputs if part is None else [x for d in self.inputs for x in _parts(d)]
        slopes = slopes_of(ufunc, output, _call)
        self.partials = tuple(
            functools.partial(self._slope, n, slopes[n] if n < len(slopes) else None) for n in range(len(self.operands))
        )

    def result_dtype(self, *dtypes: DType, **params: object) -> DType:
        self.require(list(dtypes) == self.operands, "operands must have the dtypes of its loop")
        return self.dtype if self.part is None else part_dtype(self.dtype)

    def evaluate(self, *arrays: Array, **params: object) -> Array:
        parts, ufunc = iter(arrays), ufunc_named(self.path)
        if self.part is not None:
            arrays = tuple(next(parts) + 1j * next(parts) if d.kind == "c" else next(parts) for d in self.inputs)
        results = ufunc(*arrays, signature=self.types)
        result: Array = results[self.output] if ufunc.nout > 1 else results
        return result if self.part is None else (result.real, result.imag)[self.part]

    def on_parts(self, part: int) -> SpecialFunction:
        """The version on real numbers."""
        return _function(self.ufunc, self.types, self.output, part)

    def describe(self) -> str:
        """The function, as the user knows it."""
        return PREFIX + self.ufunc.lstrip("_")

    def _slope(self, position: int, slope: Partial, *terms: Term) -> Term:
        """A rule gets an integer operand, such as an order, as a real one."""
        b, real = terms[0].b, part_dtype(self.dtype)
        if slope is None or (self.ufunc in ONLY_REAL and any(x.is_complex for x in terms)):
            advice = "Pass that argument through ft.stop_gradient, or give the call a rule with ft.custom_jvp."
            raise InvalidValueError(
                f"{self.describe()} has no derivative by argument {position + 1}. {advice}", b.source
            )
        return slope(*[x if x.is_complex else Term(b, cast(b, x.value, real)) for x in terms])


def _parts(dtype: DType) -> list[DType]:
    return [part_dtype(dtype)] * (2 if dtype.kind == "c" else 1)


@functools.cache
def _function(ufunc: str, types: str, output: int, part: int | None = None) -> SpecialFunction:
    return SpecialFunction(ufunc, types, output, part)


def outputs_of(ufunc: np.ufunc, dtypes: list[DType]) -> list[SpecialFunction]:
    """The primitives for the loop whose operands have these dtypes."""
    types = next(t for t in ufunc.types if [np.dtype(code) for code in t[: ufunc.nin]] == dtypes)
    return [_function(ufunc.__name__, types, output) for output in range(ufunc.nout)]


def stored_function(name: str) -> SpecialFunction | None:
    """The primitive that a file names, if there is one. This imports SciPy."""
    ufunc, _, rest = name.removeprefix(PREFIX).partition(".")
    found = getattr(importlib.import_module(_HOME), ufunc, None)
    if not isinstance(found, np.ufunc) or found.signature:
        return None
    loops = [t for t in found.types if all(is_supported(np.dtype(code)) for code in t.replace("->", ""))]
    known = {f"{t.replace('->', '_')}.{output}": (t, output) for t in loops for output in range(found.nout)}
    return _function(ufunc, *known[rest]) if rest in known else None


def _call(name: str, *args: Term | float, output: int = 0) -> Term:
    """A function in a derivative rule. A number takes the dtype of the parts of the last term."""
    model = next(x for x in reversed(args) if isinstance(x, Term))
    b, ufunc, real = model.b, ufunc_named(f"{_HOME}.{name}"), part_dtype(model.value.dtype)
    given: Operands = [x.value if isinstance(x, Term) else Constant(x, real) for x in args]
    dtypes = list(ufunc.resolve_dtypes((*[x.dtype for x in given], *[None] * ufunc.nout)))[: ufunc.nin]
    result = b.emit(outputs_of(ufunc, dtypes)[output], *[cast(b, x, d) for x, d in zip(given, dtypes)])
    return Term(b, _as_dtype(b, result, model))


def _as_dtype(b: Builder, x: Operand, model: Term) -> Operand:
    return cast(b, movement.broadcast_to(b, x, model.value.shape), model.value.dtype)
