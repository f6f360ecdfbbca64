"""The operation by which a graph calls a routine that is written in `language/`. Only the back end makes these.

    lu, swaps = call(b, factor_lu, [a], [a.type, swaps_type], run_cost=n**3, options={}, stacked=1)

calls `factor_lu(lu[i], swaps[i], a[i])` for each `i`, with a `Matrix` or a `Vector` for each array.
"""

import inspect
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fusetrace.codegen.llvm.builder import I64, PTR, VOID, Module, Val
from fusetrace.codegen.routines.language.arrays import Matrix, Vector
from fusetrace.codegen.routines.plan import RoutinePlan
from fusetrace.ir.builder import Builder, types_of
from fusetrace.ir.graph import Op, Operand, Operands, Params, Primitive
from fusetrace.ir.sizes import Shape, Size
from fusetrace.ir.types import ArrayType, DType, dtype_name


@dataclass(frozen=True, repr=False)
class ArrayRoutine:
    """`function(*results, *scratch, *operands, **options, **extras)`, for arrays of given dtypes and ranks."""

    function: Callable[..., None]
    arrays: tuple[tuple[DType, int], ...]  # the dtype and the number of axes of each
    options: tuple[tuple[str, Hashable], ...]  # known while compiling
    extras: tuple[str, ...]  # which of `task` and `threads` it is passed when it runs

    def __repr__(self) -> str:
        dtypes = dict.fromkeys(dtype_name(dtype) for dtype, _ in self.arrays)
        options = [name if value is True else f"{name}_{value}" for name, value in self.options if value is not False]
        ranks = "".join(str(ndim) for _, ndim in self.arrays)
        return re.sub(r"\W+", "_", "_".join([self.function.__name__, *options, *self.extras, *dtypes, ranks]))

    def define(self, module: Module) -> str:
        """Add this routine to `module` unless it is there, and return its name."""
        if (name := repr(self)) not in module.functions:
            count = len(self.arrays)
            words = sum(ndim for _, ndim in self.arrays) + len(self.extras)
            f = module.function(name, VOID, [PTR] * count + [I64] * words)
            sizes = iter(f.params[count:])
            views = [_view(pointer, *array, sizes) for pointer, array in zip(f.params, self.arrays)]
            self.function(*views, **dict(self.options), **dict(zip(self.extras, sizes)))
            f.ret()
        return name


def _view(pointer: Val, dtype: DType, ndim: int, sizes: Iterator[Val]) -> Vector | Matrix:
    """A scalar is a vector of one element."""
    if ndim < 2:
        return Vector(pointer, dtype, next(sizes) if ndim else pointer.f.constant(I64, 1))
    rows, columns = next(sizes), next(sizes)
    return Matrix(pointer, dtype, rows, columns, columns)


class RoutineParams(Params):
    """The parameters of `routine`. The types are those of the results, and then of the scratch arrays."""

    routine: ArrayRoutine
    dtypes: tuple[DType, ...]
    shapes: tuple[Shape, ...]
    results: int
    stacked: int
    sizes: Shape
    tasks: Size | None
    run_cost: int


class RunRoutine(Primitive):
    """A call of an `ArrayRoutine` for each index of the first `stacked` axes. It is pure, and cannot fail."""

    params_type = RoutineParams
    single_result = False

    def __init__(self) -> None:
        self.name = "routine"  # and is not registered, so that no file can name it

    def infer(
        self, *_: Operand, dtypes: tuple[DType, ...], shapes: tuple[Shape, ...], results: int, **others: object
    ) -> list[ArrayType]:
        return list(map(ArrayType, dtypes, shapes))[:results]


class AdvanceState(RunRoutine):
    """One whose first result starts as its first operand."""

    advances_state = True


run_routine, advance_state = RunRoutine(), AdvanceState()


def call(
    b: Builder,
    function: Callable[..., None],
    operands: Operands,
    results: Sequence[ArrayType],
    run_cost: int,
    *,
    options: Mapping[str, Hashable],
    stacked: int = 0,
    scratch: Sequence[ArrayType] = (),
    tasks: Size | None = None,
    is_large: bool = False,
    primitive: RunRoutine = run_routine,
) -> Operands:
    """Emit a call. `run_cost` is that of one task, or of one matrix of the stack.

    `options` are further keywords for `function`, which is compiled for each set of them. If it has a parameter
    `threads`, it gets that only if the work `is_large`, so a small call has no code for sharing work.
    """
    unstacked = [ArrayType(x.dtype, x.shape[stacked:]) for x in (*results, *types_of(operands))]
    seen = [*unstacked[: len(results)], *scratch, *unstacked[len(results) :]]
    takes_threads = is_large and "threads" in inspect.signature(function).parameters
    extras = tuple(name for name, is_given in (("task", tasks is not None), ("threads", takes_threads)) if is_given)
    params = RoutineParams(
        routine=ArrayRoutine(function, tuple((x.dtype, x.ndim) for x in seen), tuple(options.items()), extras),
        dtypes=tuple(x.dtype for x in (*results, *scratch)),
        shapes=tuple(x.shape for x in (*results, *scratch)),
        results=len(results),
        stacked=stacked,
        sizes=tuple(size for x in seen for size in x.shape),
        tasks=tasks,
        run_cost=run_cost,
    )
    return b.apply(primitive, operands, params)


def _plan(op: Op) -> RoutinePlan:
    params = RoutineParams.of(op)
    scratch = list(map(ArrayType, params.dtypes, params.shapes))[params.results :]
    lead, takes_threads = params.shapes[0][: params.stacked], "threads" in params.routine.extras
    return RoutinePlan(params.routine, params.sizes, params.run_cost, lead, scratch, params.tasks, takes_threads)


PLANS: dict[Primitive, Callable[[Op], RoutinePlan]] = {run_routine: _plan, advance_state: _plan}
