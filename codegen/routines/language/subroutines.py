"""Turns a Python function that emits code into an LLVM function, and calls that, on one thread or on all."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Concatenate, ParamSpec, TypeVar, cast

from fusetrace.codegen.llvm.abi import RUN_TABLE, Context, Row, Status
from fusetrace.codegen.llvm.builder import I32, I64, PTR, VOID, Val
from fusetrace.codegen.llvm.ufunc_loops import words_on_stack
from fusetrace.codegen.routines.language.arrays import Matrix, Vector
from fusetrace.codegen.routines.language.numbers import Number

P = ParamSpec("P")
T = TypeVar("T")


def _with_values(x: T, change: Callable[[Val], object]) -> T:
    """A copy of an argument, with `change` applied to each part that is only known when the code runs."""
    new: object = x
    if isinstance(x, Val):
        new = change(x)
    elif isinstance(x, Number | Vector | Matrix):
        new = type(x)(**_with_values(vars(x), change))
    elif isinstance(x, dict):
        new = {name: _with_values(item, change) for name, item in x.items()}
    elif isinstance(x, tuple):
        new = tuple(_with_values(item, change) for item in x)
    return cast(T, new)


class _Arguments:
    """Those of one call, taken apart into the `values` to pass and the `name` of the version that takes them."""

    def __init__(self, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        self.tree = tuple(args), dict(kwargs)
        self.values: list[Val] = []
        _with_values(self.tree, self.values.append)
        self.types = [x.type for x in self.values]
        outline = _with_values(self.tree, lambda x: x.type)
        digest = hashlib.sha256(repr((function.__module__, outline)).encode()).hexdigest()[:8]
        self.name = f"{function.__name__.lstrip('_')}.{digest}"

    def given(self, values: Iterator[Val]) -> tuple[tuple[object, ...], dict[str, object]]:
        """The same arguments, made of other values."""
        return _with_values(self.tree, lambda _: next(values))


def subroutine(function: Callable[P, None]) -> Callable[P, None]:
    """Emit `function` once for each set of types and plain values that it is called with. It may call itself."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        arguments = _Arguments(function, args, kwargs)
        caller = arguments.values[0].f
        if arguments.name not in caller.module.functions:
            f = caller.module.function(arguments.name, VOID, arguments.types)
            _apply(function, *arguments.given(iter(f.params)))
            f.ret()
        caller.call(arguments.name, VOID, *arguments.values)

    return call


def with_result(function: Callable[P, Number]) -> Callable[P, Number]:
    """`subroutine`, for a function that gives a number. Its parts come back as the lanes of one vector."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Number:
        arguments = _Arguments(function, args, kwargs)
        caller = arguments.values[0].f
        module = caller.module
        if arguments.name not in module.functions:
            f = module.function(arguments.name, VOID, arguments.types)
            f.ret(result := f.vector(_apply(function, *arguments.given(iter(f.params))).parts))
            module.set_result(arguments.name, result.type)
        result = caller.call(arguments.name, module.results[arguments.name], *arguments.values)
        return Number(*map(result.lane, range(result.type.lanes)))

    return call


def _apply(function: Callable[..., T], args: Sequence[object], kwargs: Mapping[str, object]) -> T:
    return function(*args, **kwargs)


def on_threads(
    threads: Val, tasks: Val, function: Callable[Concatenate[Val, P], None], *args: P.args, **kwargs: P.kwargs
) -> None:
    """`function(task, *args)` for each task, as one launch on the pool. Within another launch it gets one thread."""
    f, arguments = threads.f, _Arguments(function, args, kwargs)
    name = f"{arguments.name}.task"
    if name not in f.module.functions:
        kernel = f.module.function(name, I32, [PTR, PTR, I64, PTR])
        frame, _, task, _ = kernel.params
        given, keywords = arguments.given(frame.at(n, I64).load(type) for n, type in enumerate(arguments.types, 1))
        _apply(function, (task, *given), keywords)
        kernel.ret(kernel.constant(I32, Status.OK))
    # With no poll function, since a worker's thread may be the one that runs this.
    context = words_on_stack(f, [threads if field is Context.THREADS else 0 for field in Context])
    row = words_on_stack(f, [tasks if n == Row.TASKS + 1 else 0 for n in range(Row.ARGUMENTS)])
    frame, kernels = words_on_stack(f, [0, *arguments.values]), words_on_stack(f, [f.symbol(name)])
    f.call(RUN_TABLE, I32, context, frame, kernels, row, 1)
