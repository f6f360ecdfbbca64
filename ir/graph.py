"""The graph IR: values, primitives, operations and graphs.

    func f(%x: f32[8,4], %w: f32[4]) {
      %2: f32[8,4] = broadcast(%w, shape=[8, 4], axes=[1])
      %3: f32[8,4] = multiply(%x, %2)
      %4: f32[8] = reduce(%3, combine='add', axes=[1])
      return %4
    }

Every pass may assume these invariants, and must keep them. `ir.verifier` checks each.

1. Single assignment. A value is defined once, as a parameter of the graph or as the result of one operation.
2. Order. An operation reads only constants, and values that are defined before it. So do the outputs.
3. Closure. A nested graph, or *region*, reads no value of the graph around it: it gets them as parameters.
4. Parameters. Those of an operation are of its primitive's `params_type`. Only a `Region` has graphs among them.
5. Types. Results have the types that the primitive infers from the operands. Each has a known dtype, and no size that
   is sure to be negative. Nothing is promoted or broadcast implicitly, except that a scalar constant may stand for a
   whole operand of an elementwise primitive.
6. Scopes. A local symbol (`ir.scopes`) is mentioned only after it is bound, and never by the results of a region that
   binds it.

Two more hold by convention. Values are immutable and have no layout: a write gives a new value, and whether that
happens in place is the back end's choice. And nothing here changes once it is made: a pass builds a new graph.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, ParamSpec, TypeAlias, TypeVar, cast

import numpy as np
import numpy.typing as npt

from fusetrace.ir.errors import InternalError, Source
from fusetrace.ir.params import Params as Params
from fusetrace.ir.sizes import Shape
from fusetrace.ir.types import Array, ArrayType, DType

if TYPE_CHECKING:
    from fusetrace.ir.builder import Builder

P = ParamSpec("P")
T = TypeVar("T")


class Operand:
    """What an operation reads: a `Value` or a `Constant`. Operands compare by identity."""

    __slots__ = ("dtype", "shape", "type")

    def __init__(self, type: ArrayType) -> None:
        self.type = type
        self.dtype: DType = type.dtype
        self.shape: Shape = type.shape

    @property
    def key(self) -> Hashable:
        """Equal for operands that are known to hold the same bits."""
        return self


class Value(Operand):
    """A parameter of a graph, or the result of one operation."""

    __slots__ = ("name",)

    def __init__(self, type: ArrayType, name: str = "") -> None:
        super().__init__(type)
        self.name = name


class Constant(Operand):
    """An array known when compiling. A scalar becomes part of the code; the rest go by pointer."""

    __slots__ = ("array",)

    def __init__(self, array: npt.ArrayLike, dtype: DType | None = None) -> None:
        self.array: Array = np.asarray(array, dtype, order="C")
        if not self.array.flags.aligned:
            self.array = self.array.copy()
        super().__init__(ArrayType(self.array.dtype, self.array.shape))

    @property
    def key(self) -> Hashable:
        return self if self.shape else (self.dtype, self.array.tobytes())


def is_literal(operand: Operand) -> bool:
    """Whether `operand` is a scalar constant."""
    return isinstance(operand, Constant) and not operand.shape


Flags: TypeAlias = Sequence[bool]  # a mask: one bool for each operand, parameter or output
Operands: TypeAlias = Sequence[Operand]
Tangents: TypeAlias = Sequence[Operand | None]  # None is a zero that is never computed
# What an operand adds to its cotangent: a value, or a function that adds to the sum so far in place.
Addend: TypeAlias = Operand | Callable[[Operand], Operand] | None
PRIMITIVES: dict[str, Primitive] = {}


class Primitive:
    """A kind of operation, with all of its rules. Making one registers it in `PRIMITIVES`.

    | Rule | Takes, and then the parameters as keywords | Needed if |
    |---|---|---|
    | `infer` | `*operands` | always |
    | `evaluate` | `*arrays` | always |
    | `simplify` | `b, *operands` | it has regions or no result; the identities of the others are in `ir.rewrites` |
    | `jvp` | `b, operands, tangents, result` | it gives floats |
    | `transpose` | `b, cotangent, operands, linear` | it is linear in an operand |
    | `batch` | `b, size, operands, batched` | it has operands |

    `b` is the builder that a rule emits into. Each subclass spells out its own signatures, and mypy checks a call of
    `Builder.emit` against that of `infer`. With `single_result = False`, rules return sequences, and `batch` also says
    which results have the new axis. A primitive with nested graphs is an `ir.region.Region`.
    """

    params_type: ClassVar[type[Params]] = Params
    single_result: ClassVar[bool] = True
    is_view: ClassVar[bool] = False  # each element of the result is one of the operand's, at a computed index
    writes_in_place: ClassVar[bool] = False  # the result is the first operand with a part overwritten
    advances_state: ClassVar[bool] = False  # the first of its results can take the place of the first operand
    is_free_to_recompute: ClassVar[bool] = False  # so the backward pass repeats it, and saves no residual
    has_regions: ClassVar[bool] = False
    binds_size: ClassVar[bool] = False  # it gives a local symbol its value, for the rest of the graph
    cost: int = 1  # for one element, in cheap arithmetic instructions
    is_transient: ClassVar[bool] = False  # whether it matters only to transforms, and so must `expand`

    def __init__(self, name: str) -> None:
        self.name = name
        PRIMITIVES[name] = self

    def infer(self, *args: Any, **params: Any) -> Any:
        """The type of the result, given the operands. Rejects ill-typed ones through `require`."""
        raise NotImplementedError

    def evaluate(self, *args: Any, **params: Any) -> Any:
        """The result, given NumPy arrays. It may be a view, and must not write to them.

        Sizes are numbers here. One that `has_regions` or `binds_size` also gets the interpreter's `bindings`.
        """
        raise NotImplementedError

    def write(self, *args: Any, **params: Any) -> Array:
        """`evaluate`, for a primitive that `writes_in_place`, by overwriting the first array."""
        raise NotImplementedError

    def simplify(self, b: Builder, *args: Any, **params: Any) -> Any:
        """Results with the same bits that are cheaper, emitted into `b`, or None."""
        return None

    def jvp(self, b: Builder, *args: Any, **params: Any) -> Any:
        """The tangent of a float result, or None, given `(operands, tangents, result)`."""
        raise NotImplementedError

    def transpose(self, b: Any, *args: Any, **params: Any) -> Any:
        """An `Addend` for each operand that the result is linear in, given `(cotangent, operands, linear)`.

        An operand that is `linear` has no value here, only a type. `b` is an `ir.rule_builders.Transposer`.
        """
        return [None] * len(args[1])

    def batch(self, b: Builder, *args: Any, **params: Any) -> Any:
        """The result with a new first axis, given `(size, operands, batched)`. Batched operands have it too."""
        raise NotImplementedError

    def expand(self, b: Builder, operands: Operands, params: Any) -> Operands:
        """The results in terms of other primitives. Here and below, `params` is a `params_type`."""
        raise NotImplementedError

    def has_effect(self, params: Any) -> bool:
        """Whether the operation must run even if nothing reads its results."""
        return False

    def is_pure(self, params: Any) -> bool:
        """Whether two runs on the same operands can be merged into one, or the one be moved."""
        return True

    def require(self, condition: bool, rule: str) -> None:
        """Reject an ill-typed operation."""
        if not condition:
            raise InternalError(f"ill-typed {self.name}: {rule}")

    def __repr__(self) -> str:
        return self.name


def map_regions(params: Params, change: Callable[[Graph], Graph]) -> Params:
    """`params`, with `change` applied to each graph among them."""
    changed = {name: change(p) for name, p in params.items() if isinstance(p, Graph)}
    return type(params)(**{**params.__dict__, **changed}) if changed else params


@dataclass(slots=True, eq=False)
class Op:
    """One use of a primitive. A parameter that is a `Graph` is a nested region."""

    primitive: Primitive
    operands: tuple[Operand, ...]
    params: Params
    results: tuple[Value, ...]
    source: Source | None

    @staticmethod
    def of(primitive: Primitive, operands: Operands, params: Params, source: Source | None) -> Op:
        """An operation with new results, of the types that `primitive` infers."""
        inferred = primitive.infer(*operands, **params.__dict__)
        results = (Value(inferred),) if primitive.single_result else tuple(map(Value, inferred))
        return Op(primitive, tuple(operands), params, results, source)

    @property
    def result(self) -> Value:
        """The only result."""
        (result,) = self.results
        return result

    @property
    def has_effect(self) -> bool:
        """Whether this must run even if nothing reads its results."""
        return self.primitive.has_effect(self.params)

    @property
    def regions(self) -> list[Graph]:
        """The graphs nested in this operation."""
        return [] if self.primitive.single_result else [p for p in self.params.values() if isinstance(p, Graph)]


@dataclass(frozen=True, eq=False)
class Graph:
    """A closed function: its operations read only its parameters, constants and earlier results."""

    name: str
    params: Sequence[Value]
    ops: Sequence[Op]
    outputs: Sequence[Operand]
    _answers: dict[Hashable, object] = field(default_factory=dict, init=False, repr=False)

    def recall(self, function: Callable[Concatenate[Graph, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """`function(self, *args)`, memoized on this graph. Callers must not change the result.

        A region's rule may run a pass on its body several times, as a loop does to reach a fixed point. Each run meets
        the same inner regions, so without this the time would be exponential in the depth of nesting.
        """
        key = (function, *[tuple(x) if isinstance(x, list) else x for x in args], *kwargs.items())
        if key not in self._answers:
            self._answers[key] = function(self, *args, **kwargs)
        return cast(T, self._answers[key])

    def walk(self) -> Iterator[Op]:
        """Every operation, those in nested regions included."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()

    def constants(self) -> list[Constant]:
        """The constant arrays, which are passed by pointer, in order of first use."""
        operands = [x for op in self.walk() for x in op.operands]
        operands += [x for op in self.walk() for region in op.regions for x in region.outputs]
        return [x for x in dict.fromkeys([*operands, *self.outputs]) if isinstance(x, Constant) and x.shape]
