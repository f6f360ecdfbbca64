"""`np.vectorize`, as a loop of the program around the user's function, which may branch on each element."""

import re
from collections.abc import Sequence

import numpy as np

from fusetrace.ir.errors import TracingError
from fusetrace.ir.sizes import Shape, product
from fusetrace.tracer.array import Tracer
from fusetrace.tracer.control_flow.frame import converted
from fusetrace.tracer.numpy.base import broadcast_shapes, cast, copied, lift, supported
from fusetrace.tracer.numpy.dispatch import LOOPS, guarded, has_tracers
from fusetrace.tracer.numpy.members.conversions import as_python
from fusetrace.tracer.numpy.typed import ArrayLike, tnp
from fusetrace.tracer.sources import user_source


def call_vectorized(function: np.vectorize, /, *args: object, **kwargs: object) -> object:
    """`function(*args, **kwargs)`."""
    given: dict[int | str, object] = dict([*enumerate(args), *kwargs.items()])
    if not has_tracers(list(given.values())):
        return function(*args, **kwargs)
    mapped = [key for key in given if key not in (function.excluded or ())]
    inputs = (function.signature or "").partition("->")[0]
    ranks = [len(re.findall(r"\w+", axes)) for axes in re.findall(r"\((.*?)\)", inputs)] or [0] * len(mapped)
    shape, rows = guarded("np.vectorize", _rows, ([given[key] for key in mapped], ranks), {})

    def call(elements: Sequence[Tracer]) -> object:
        own = given | dict(zip(mapped, elements))
        return converted(function.pyfunc)(*[own[n] for n in range(len(args))], **{key: own[key] for key in kwargs})

    def step(_: None, row: Sequence[Tracer]) -> tuple[None, object]:
        # Without a signature, NumPy hands over Python's numbers.
        return None, call([x if function.signature else as_python(x[()]) for x in row])

    codes: Sequence[str | None] | None = function.otypes
    if codes is None and not function.signature:
        # NumPy learns the dtypes from one more call, on NumPy's scalars. Unless that draws or writes, it is dead code.
        if function.cache:
            raise TracingError("np.vectorize with `cache` needs `otypes` to be traced", user_source())
        first = call(guarded("np.vectorize", _first_elements, (rows,), {}))
        codes = [
            guarded("np.vectorize", lift, (x,), {}).dtype.char for x in (first if type(first) is tuple else [first])
        ]

    _, results = LOOPS["scan"](step, None, rows, None, False, "vectorize")
    outputs = results if type(results) is tuple else (results,)
    if not all(isinstance(x, Tracer) for x in outputs) or len(codes or outputs) != len(outputs):
        raise TracingError(
            "a function under np.vectorize must return numbers or arrays, one for each otype", user_source()
        )

    def finished(x: Tracer, code: str | None) -> Tracer:
        return copied(cast(x, x.dtype if code is None else supported(code)).reshape((*shape, *x.shape[1:])))

    arrays = [guarded("np.vectorize", finished, pair, {}) for pair in zip(outputs, codes or [None] * len(outputs))]
    return tuple(arrays) if type(results) is tuple else arrays[0]


def _first_elements(rows: Sequence[Tracer]) -> list[Tracer]:
    if rows[0].shape[0] == 0:
        raise ValueError("cannot call `vectorize` on size 0 inputs unless `otypes` is set")
    return [x[0] for x in rows]


def _rows(given: Sequence[ArrayLike], ranks: Sequence[int]) -> tuple[Shape, list[Tracer]]:
    """The shape that is looped over, and the arrays with that as one first axis."""
    arrays = list(map(lift, given))
    if len(arrays) != len(ranks) or any(x.ndim < rank for x, rank in zip(arrays, ranks)):
        raise ValueError("the arguments do not fit the signature")
    shape = broadcast_shapes(*[x.shape[: x.ndim - rank] for x, rank in zip(arrays, ranks)])
    cores = [x.shape[x.ndim - rank :] for x, rank in zip(arrays, ranks)]
    return shape, [
        tnp.broadcast_to(x, (*shape, *core)).reshape((product(shape), *core)) for x, core in zip(arrays, cores)
    ]


LOOPS["vectorize"] = call_vectorized
