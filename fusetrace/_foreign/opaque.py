"""`kernel` and `callback`: the user's own code as an operation of a program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from fusetrace._export.spec import Spec
from fusetrace._transforms.custom import custom_function
from fusetrace.ir.errors import InvalidTypeError, InvalidValueError, TracingError
from fusetrace.ir.foreign import user
from fusetrace.ir.foreign.user import UserParams
from fusetrace.ir.forking import cached_property, postponing_forks
from fusetrace.ir.types import Array, ArrayType
from fusetrace.tracer.array import Tracer, VaryingSize, new
from fusetrace.tracer.capture.call_trace import current_captures, name_of
from fusetrace.tracer.capture.originals import with_originals
from fusetrace.tracer.capture.reach import reach
from fusetrace.tracer.numpy.dispatch import Overriding
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import active, current, suspended
from fusetrace.tracer.transforms.bodies import as_traced, is_numeric
from fusetrace.tracer.trees.structure import flatten, is_array

UserFunction = Callable[..., Any]


@overload
def kernel(fun: UserFunction, *, out: Any) -> custom_function: ...
@overload
def kernel(*, out: Any) -> Callable[[UserFunction], custom_function]: ...
def kernel(fun: UserFunction | None = None, *, out: Any) -> Any:
    """Loops that Numba compiles, as a `custom_function` that compiled programs call without entering Python.

    `fun(*inputs, *outputs)` writes its outputs, which start as zeros. Its inputs are read-only arrays and numbers.
    `out` is a `Spec` or a tuple of them, or a function of the inputs that returns those.

    >>> @kernel(out=lambda x: Spec((), np.int64))
    ... def first_negative(x, position):
    ...     while position[()] < len(x) and x[position[()]] >= 0:
    ...         position[()] += 1
    >>> first_negative(np.array([3.0, 1.0, -2.0]))
    np.int64(2)

    Indices are checked, unless `fun` is already a `numba.njit` function, which keeps its own options.
    """
    return functools.partial(kernel, out=out) if fun is None else _ForeignFunction(_Kernel(fun), out)


@overload
def callback(fun: UserFunction, *, out: Any) -> custom_function: ...
@overload
def callback(*, out: Any) -> Callable[[UserFunction], custom_function]: ...
def callback(fun: UserFunction | None = None, *, out: Any) -> Any:
    """Any Python function, as a `custom_function` that a program calls each time it runs.

    `fun` gets copies of the arrays among its arguments. `out` is a `Spec`, a tuple of them or None, or a
    function of the arguments that returns one of those. The result must have exactly those shapes and dtypes.

    >>> import fusetrace as ft
    >>> show = callback(lambda x: print("x is", x), out=None)
    >>> ft.jit(lambda x: show(x * 2))(np.ones(2))
    x is [2. 2.]
    """
    return functools.partial(callback, out=out) if fun is None else _ForeignFunction(_Callback(fun), out)


def to_numba(fun: UserFunction, /, *example_args: Any) -> UserFunction:
    """Compile `fun` to a function that `@numba.njit` code can call, with arguments of the examples' shapes and dtypes.

    It takes arrays and numbers, and returns those or tuples of them. Captured arrays are held as they are now.

        smooth = ft.to_numba(lambda x: (x[1:] + x[:-1]) / 2, ft.Spec(100, np.float64))
    """
    from fusetrace._foreign.numba_programs import as_numba  # which imports Numba

    return as_numba(fun, example_args)


class _Opaque:
    """Holds a function where tracing does not look, since what it captures must stay as it is for run time."""

    primitive: user.UserCall

    def __init__(self, fun: UserFunction) -> None:
        if not callable(fun):
            raise InvalidTypeError(f"ft.{self.primitive} takes a function, not {fun!r}", user_source())
        self.fun, self.name = fun, name_of(fun)
        self.title = f"the ft.{self.primitive} `{self.name}`"

    def __call__(self, out: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.check_arguments(args, kwargs)
        declared = out(*args, **kwargs) if callable(out) else out
        specs = declared if isinstance(declared, tuple | list) else [declared]
        types = [] if declared is None else list(map(self.type_of, specs))
        code, inputs = self.bind(args, kwargs, types, isinstance(declared, Spec))
        if active():
            results = self.emit(code, inputs, types)
        else:
            results = [x if x.shape else x[()] for x in code.run(list(map(np.asarray, inputs)), types)]
        return None if declared is None else results[0] if isinstance(declared, Spec) else tuple(results)

    def check_arguments(self, args: Any, kwargs: Any) -> None:
        """Before `out` sees them."""
        leaves = flatten((args, kwargs))[0]
        self.refuse_masks(leaves, user_source())
        for leaf in leaves:
            if isinstance(leaf, Overriding):
                type(leaf).refuse(leaf, f"an ft.{self.primitive}")

    def refuse_masks(self, leaves: Sequence[Any], source: Any) -> None:
        if any(isinstance(x, np.ma.MaskedArray) for x in leaves):
            message = f"{self.title} cannot take or return a masked array. Pass its data and its mask apart."
            raise InvalidTypeError(message, source)

    def bind(self, args: Any, kwargs: Any, types: list[ArrayType], is_bare: bool) -> tuple[user.Code, list[Any]]:
        """The code for this call, and the arguments that it gets at run time."""
        raise NotImplementedError

    def type_of(self, spec: Any) -> ArrayType:
        if not isinstance(spec, Spec) or any(isinstance(size, str) for size in spec.shape):
            message = f"`out` of {self.title} must give an ft.Spec or a tuple of them, with numbers for sizes"
            raise InvalidTypeError(f"{message}, such as ft.Spec(x.shape, x.dtype), not {spec!r}", user_source())
        sizes: tuple[Any, ...] = spec.shape
        return ArrayType(spec.dtype, tuple(n.count if isinstance(n, VaryingSize) else n for n in sizes))

    def refuse_tracers(self, fun: UserFunction) -> None:
        if active() and reach([fun])[0]:
            advice = "Pass it as an argument, or make the function outside the traced one."
            raise TracingError(f"{self.title} captures an array that is being traced. {advice}", user_source())

    def emit(self, code: user.Code, inputs: list[Any], types: list[ArrayType]) -> list[Any]:
        trace, operands = current(), [as_traced(x, f"the arguments of {self.title}").read() for x in inputs]
        trace.source = user_source()
        params = UserParams(code=code, dtypes=tuple(x.dtype for x in types), shapes=tuple(x.shape for x in types))
        return [new(x) for x in trace.apply(self.primitive, operands, params)]


class _ForeignFunction(custom_function):
    _needs_outputs = False

    def __init__(self, opaque: _Opaque, out: Any) -> None:
        super().__init__(functools.partial(opaque, out))
        self.__name__ = opaque.name
        for name in ("__module__", "__qualname__", "__doc__"):
            setattr(self, name, getattr(opaque.fun, name, opaque.name))


class _Kernel(_Opaque):
    primitive = user.kernel

    def __reduce__(self) -> Any:
        return _Kernel, (self.fun,)

    @cached_property
    def compiler(self) -> Any:
        with suspended(), postponing_forks:
            from fusetrace._foreign.numba_kernels import Compiler  # which imports Numba

            return Compiler(self.fun, self.name)

    def check_arguments(self, args: Any, kwargs: Any) -> None:
        super().check_arguments(args, kwargs)
        if kwargs or not all(map(is_numeric, args)):
            raise InvalidTypeError(f"{self.title} takes only arrays and numbers, by position", user_source())

    def bind(self, args: Any, kwargs: Any, types: list[ArrayType], is_bare: bool) -> tuple[user.Code, list[Any]]:
        if not types:
            raise InvalidTypeError(f"{self.title} needs at least one output", user_source())
        self.refuse_tracers(self.fun)
        arrays = [x if isinstance(x, Tracer) else np.asarray(x) for x in args]
        inputs = tuple((x.dtype.newbyteorder("="), x.ndim) for x in arrays)
        with suspended(), postponing_forks:
            return self.compiler.code(inputs, tuple((x.dtype, x.ndim) for x in types)), list(args)


class _Callback(_Opaque):
    primitive = user.callback

    def bind(self, args: Any, kwargs: Any, types: list[ArrayType], is_bare: bool) -> tuple[user.Code, list[Any]]:
        leaves, structure = flatten((args, kwargs))
        forms = [_form(x) for x in leaves]
        held = self.fun, tuple(None if form else x for x, form in zip(leaves, forms))
        fun, statics = with_originals(held, current_captures()) if active() else held
        self.refuse_tracers(fun)

        def call(arrays: Sequence[Array]) -> Any:
            given = iter(arrays)
            parts = (_FORMS[form](next(given)) if form else x for x, form in zip(statics, forms))
            args, kwargs = structure.build(parts)
            return fun(*args, **kwargs)

        return _PythonCode(self, call, is_bare), [x for x, form in zip(leaves, forms) if form]


_FORMS: dict[str, Callable[[Array], Any]] = {"array": np.array, "scalar": lambda x: x[()], "python": np.ndarray.item}


def _form(leaf: Any) -> str | None:
    if isinstance(leaf, Tracer):
        return leaf.form
    return None if not is_array(leaf) else "array" if isinstance(leaf, np.ndarray) else "scalar"


class _PythonCode:
    def __init__(self, owner: _Callback, call: Callable[[Sequence[Array]], Any], is_bare: bool) -> None:
        self.owner, self.call, self.is_bare, self.source = owner, call, is_bare, user_source()

    def __repr__(self) -> str:
        return self.owner.name

    def run(self, arrays: Sequence[Array], types: Sequence[ArrayType]) -> list[Array]:
        returned = self.call(arrays)
        parts = [returned] if self.is_bare else () if returned is None else returned
        if not isinstance(parts, tuple | list) or len(parts) != len(types):
            wanted = f"a tuple of {len(types)}" if types else "None"
            raise InvalidValueError(f"{self.owner.title} must return {wanted}, as its `out` says", self.source)
        self.owner.refuse_masks(parts, self.source)
        return [self.checked(x, type) for x, type in zip(parts, types)]

    def checked(self, result: Any, wanted: ArrayType) -> Array:
        """A copy, since the function may change its array later. A Python number adapts, as in NumPy."""
        is_weak = type(result) in (bool, int, float, complex) and np.result_type(result, wanted.dtype) == wanted.dtype
        array = np.asarray(result, wanted.dtype if is_weak else None)
        if (array.dtype.newbyteorder("="), array.shape) != tuple(wanted):
            found, said = (f"{x.dtype} of shape {x.shape}" for x in (array, wanted))
            raise InvalidValueError(f"{self.owner.title} returned {found}, but its `out` says {said}", self.source)
        return np.array(array, wanted.dtype, order="C")
