"""A draw from one of NumPy's generators, as a pure function from one state to the next.

    %state2, %x = draw(%state, %df, kind='PCG64', name='chisquare', shape=[100])

The state orders the draws, so none is merged or dropped, and a checkpoint that is replayed gets the same numbers.
"""

from collections.abc import Hashable, Sequence
from typing import NoReturn

import numpy as np

from fusetrace.ir.builder import Builder
from fusetrace.ir.errors import InvalidValueError
from fusetrace.ir.foreign.generator_states import copy_state, spare_generator, states_of
from fusetrace.ir.foreign.numpy_calls import NumPyCall, NumPyParams
from fusetrace.ir.graph import Operand, Operands, Tangents
from fusetrace.ir.ops.random import DERIVATIVE_ADVICE
from fusetrace.ir.sizes import Shape
from fusetrace.ir.types import Array, ArrayType, DType, is_float

USE_FT_RANDOM = "Use ft.random, whose generators work there."


class DrawParams(NumPyParams):
    """The parameters of `draw`. `name` is the method, and `options` are its further keywords."""

    kind: str
    is_legacy: bool
    dtype: DType
    shape: Shape
    options: tuple[tuple[str, Hashable], ...]

    @property
    def states(self) -> int:
        """How many of the operands and of the results are states."""
        return 1 + self.is_legacy


class Draw(NumPyCall):
    """`generator.name(*parameters, size=shape)`. The bounds of `integers` both count, for a `RandomState` too."""

    params_type = DrawParams
    advances_state = True

    def infer_call(
        self, *xs: Operand, name: str, kind: str, is_legacy: bool, dtype: DType, shape: Shape, options: object
    ) -> list[ArrayType]:
        return [*[ArrayType(x.dtype, x.shape) for x in xs[: 1 + is_legacy]], ArrayType(dtype, shape)]

    def run(self, arrays: Sequence[Array], types: Sequence[ArrayType], params: DrawParams) -> tuple[Array, ...]:
        generator = spare_generator(params.kind, params.is_legacy)
        own, given = states_of(generator), arrays[: params.states]
        copy_state(params.kind, own[0], given[0])
        for target, source in zip(own[1:], given[1:]):
            target[...] = source
        values = draw_now(generator, params, arrays[params.states :], tuple(map(int, types[-1].shape)))
        copy_state(params.kind, state := given[0].copy(), own[0])
        return state, *[x.copy() for x in own[1:]], values

    def describe(self, params: NumPyParams) -> str:
        return f"np.random's {params.name}"

    def jvp(self, b: Builder, xs: Operands, ts: Tangents, results: Operands, name: str, **others: object) -> Tangents:
        if is_float(results[-1].dtype) and any(ts):
            message = f"np.random's {name} has no derivative by this parameter. {DERIVATIVE_ADVICE}"
            raise InvalidValueError(message, b.source)
        return [None] * len(results)

    def batch(self, b: Builder, *args: object, **params: object) -> NoReturn:
        raise InvalidValueError(f"NumPy's generators cannot draw under vmap. {USE_FT_RANDOM}", b.source)


def draw_now(generator: object, params: DrawParams, parameters: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """The same draw, from a real generator."""
    name, options, given = params.name, dict[str, object](params.options), [x[()] for x in parameters]
    if name == "permutation":
        return np.asarray(generator.permutation(shape[0]))  # type: ignore[attr-defined]
    if name == "integers" and params.is_legacy:
        name, given = "randint", [given[0], np.add(given[1], 1, dtype=object)]
    elif name == "integers":
        options["endpoint"] = True
    elif name == "choice":
        given, options["p"] = given[:1], given[1] if given[1:] else None
    size = shape[:-1] if name in ("dirichlet", "multinomial") else shape
    return np.asarray(getattr(generator, name)(*given, size=size, **options))


draw = Draw("draw")
