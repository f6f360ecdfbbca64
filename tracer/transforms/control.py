"""`ft.scan`, `ft.while_loop`, `ft.fori_loop` and `ft.cond`. Python's own statements are in `tracer/control_flow/`.

Each body is traced once, and a `scan`, `while` or `cond` is emitted around its graph.
An outer array that a body only reads becomes a constant operand. One that it writes is carried like the user's carry,
and written back after the loop:

    def step(h, x):            scan(w, h0, log, xs), with the body
        log[...] += x              (w, h, log, x) -> (new_h, new_log, y)
        return h @ w, h.sum()
"""

import operator
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from fusetrace.ir.builder import cut, pick
from fusetrace.ir.errors import (
    InternalError,
    InvalidTypeError,
    InvalidValueError,
    NestingError,
    OutOfRangeError,
    Source,
    TracingError,
)
from fusetrace.ir.graph import Operand, Operands, Value
from fusetrace.ir.ops.elementwise import cast as cast_value
from fusetrace.ir.params import replace_params
from fusetrace.ir.regions.cond import cond
from fusetrace.ir.regions.loop import WhileParams, while_
from fusetrace.ir.regions.scan import ScanParams, scan
from fusetrace.ir.scopes import Local
from fusetrace.ir.sizes import Size
from fusetrace.ir.types import BOOL, INT64, UINT64, ArrayType, DType
from fusetrace.tracer.array import Tracer, VaryingSize, new
from fusetrace.tracer.capture.call_trace import CallTrace, name_of
from fusetrace.tracer.capture.reach import reach
from fusetrace.tracer.concrete import evaluate
from fusetrace.tracer.control_flow.branches import revealed
from fusetrace.tracer.control_flow.frame import converted
from fusetrace.tracer.control_flow.merging.values import exceeds_int64
from fusetrace.tracer.control_flow.regions import cond_of, write_back
from fusetrace.tracer.control_flow.sequences import expand_all
from fusetrace.tracer.numpy.base import cast, check, lift, plain, result_type, size_argument
from fusetrace.tracer.numpy.ranges import Range
from fusetrace.tracer.numpy.typed import tnp
from fusetrace.tracer.region_trace import Body
from fusetrace.tracer.sizes import at_least, is_local, same_shape, surely_at_least
from fusetrace.tracer.sources import user_source
from fusetrace.tracer.trace import Origin, Trace, current
from fusetrace.tracer.transforms.bodies import Packed, as_traced, is_numeric, like
from fusetrace.tracer.trees.structure import Structure, flatten, flatten_like

T = TypeVar("T")

_MOST_RETRACED_LOOPS = 14


def _predicate(value: object, what: str) -> Operand:
    x = as_traced(value, what)
    if x.array_type.size != 1:
        raise InvalidTypeError(
            f"{what} must be one truth value, not {x.array_type}. Use np.where, .any() or .all().", user_source()
        )
    return cast(x, BOOL).reshape(()).read()


def _carried(leaf: object) -> Tracer:
    if exceeds_int64(leaf):
        raise OutOfRangeError(f"the carry holds {leaf}, but a compiled Python int has 64 bits", user_source())
    return as_traced(leaf, "the carry")


def _copy(tree: T) -> T:
    """The same values in arrays of their own."""
    packed = Packed.of(tree)
    copy: T = packed.unpack(packed.values)
    return copy


@contextmanager
def _no_rebinding(*functions: object) -> Iterator[None]:
    """A body is traced once, however often it runs, so an assignment to an outer name would be wrong."""
    root, (_, records) = current().root, reach(functions)
    assert isinstance(root, CallTrace)
    root.findings.is_repeated = True
    try:
        yield
    except _NeverRunsError:
        for record in records:
            for key in record.rebound():
                record.kind.put(record.obj, key, record.entries[key])
        raise
    for record in records:
        for key, value in record.rebound().items():
            name = (
                root.captures.reached[id(record.obj)].name
                if key == "cell_contents" and id(record.obj) in root.captures.reached
                else key
            )
            if type(value) is type(record.entries[key]) is int and root.is_unread(name):
                continue  # a count of traces
            record.kind.put(record.obj, key, record.entries[key])
            what = "a nonlocal name" if name == "cell_contents" else f"the outer entry {name!r}"
            advice = (
                "Put the value in the carry or the result, or write into an array: `a[...] = value`. "
                "Python's own `for`, `while` and `if` compile too, and may assign."
            )
            raise TracingError(f"the body of a loop or branch assigns to {what}. {advice}", user_source())


class _NeverRunsError(Exception):
    """Tracing a body failed, but the plain function would not have run it."""


def _call_body(function: Callable[..., T], args: Sequence[object], never_runs: Callable[[], bool]) -> T:
    """Call the user's body of a loop or branch. It is traced even if it `never_runs`, for the types of its results."""
    try:
        result = converted(function)(*args)
        expand_all(result)
        return result
    except Exception as error:
        if isinstance(error, TracingError | InternalError) or not never_runs():
            raise
        raise _NeverRunsError from error


def _is_known_to_be(outcome: bool, trace: Trace, predicate: Operand) -> bool:
    return revealed(trace, predicate) is outcome


class _Unsettled(InvalidTypeError):
    """A step changes the type of a carry. It `could_settle` if that is only wider, as after `total = 0`."""

    def __init__(self, message: str, source: Source | None, could_settle: bool = False) -> None:
        super().__init__(message, source)
        self.could_settle = could_settle

    def after(self, peeled: Callable[[], T]) -> T:
        """The loop with its first step `peeled` off, if there is hope in that."""
        if not self.could_settle:
            raise self
        return peeled()


def _widens(start: Tracer, end: Tracer) -> bool:
    """Whether a step has only added axes or promoted, which cannot go on for ever."""
    if start.ndim == end.ndim:
        return start.dtype != end.dtype == result_type(start, end) and same_shape(
            start.array_type.shape, end.array_type.shape
        )
    return start.ndim == 0


class _LoopBody(Body):
    """The trace of one step of a loop."""


def _refuse_deep_retracing(name: str) -> None:
    """Tracing a body again traces all the loops in it again, so each level of such loops doubles the time."""
    trace: Trace | None = current()
    depth = 1
    while trace:
        if isinstance(trace, _LoopBody):
            depth += 1
        trace = trace.parent
    if depth > _MOST_RETRACED_LOOPS:
        raise NestingError(
            f"{name} lies in a nest of {depth} loops, and its carry starts as a Python number and then changes its "
            f"type. The limit for that is {_MOST_RETRACED_LOOPS} loops. Start with the final type: np.float64(0).",
            user_source(),
        )


class _Boundary(NamedTuple):
    """The values that cross the edge of a loop's body. The carries are the user's, and then the written arrays."""

    constant_params: list[Value]
    carry_params: list[Value]
    carry_outputs: list[Operand]
    constants: list[Operand]  # this and the next are values of the outer trace
    starts: list[Operand]


class _Loop(Generic[T]):
    """A loop's body, traced again for as long as a carry that began as a Python number changes its type.

    `step` traces it, and returns the new carry and an `extra`, such as the ys of a scan.
    """

    def __init__(self, name: str, init: object, step: Callable[[Body, Any], tuple[object, T]]) -> None:
        leaves, self.structure = flatten(init)
        self.starts = list(map(_carried, leaves))
        self.paths = self.structure.labels()
        while True:
            self.body = body = _LoopBody(name, runs_as_is=True)
            with body.opened():
                inputs = [
                    body.parameter(x.array_type, x.form, Origin("a loop's carry or counter")) for x in self.starts
                ]
                carry, self.extra = step(body, self.structure.build(iter(inputs)))
                ends = [_carried(x) for x in flatten_like(self.structure, carry, f"the carry that {name} returns")]
                dtypes = [result_type(*pair) for pair in zip(inputs, ends)]
                is_promoted = [
                    x.form == "python" and (end.form != "python" or dtype != x.dtype)
                    for x, end, dtype in zip(inputs, ends, dtypes)
                ]
                if not any(is_promoted):
                    self.ends = list(map(self._checked, self.starts, ends, dtypes, self.paths))
                    break
            _refuse_deep_retracing(name)
            for n in pick(range(len(ends)), is_promoted):
                self.starts[n] = like(cast(self.starts[n], dtypes[n]).read(), ends[n].form)
        self.written = body.written()
        self.constants = [storage for storage in body.outer if storage not in self.written]
        if any(body.outer[storage][0] in body.knowledge.known for storage in self.written):
            raise TracingError(
                f"{name} needs the value of an outer array while tracing, and also writes to it", user_source()
            )

    def _checked(self, start: Tracer, end: Tracer, dtype: DType, path: str) -> Operand:
        if (
            not same_shape(end.array_type.shape, start.array_type.shape)
            or dtype != start.dtype
            or (end.dtype != dtype and end.form != "python")
        ):
            message = f"the carry{path} starts as {start.array_type}, but {self.body.name} returns {end.array_type}."
            advice = "A carry must keep its shape and dtype, at least after the first step."
            raise _Unsettled(
                f"{message} {advice}", user_source(), could_settle=start.form == "python" or _widens(start, end)
            )
        return cast(end, dtype).read()

    def boundary(self) -> _Boundary:
        """The body's parameters and outputs, and the loop's operands."""
        trace, (params, finals) = current(), self.body.ends(self.written)
        trace.source = user_source()
        own = [param for param, _ in self.body.inputs[: len(self.starts)]]
        starts = [x.read() for x in self.starts] + [trace.read(storage) for storage in self.written]
        return _Boundary(
            self.body.ends(self.constants)[0],
            own + params,
            self.ends + finals,
            list(map(trace.read, self.constants)),
            starts,
        )

    def finish(self, results: Operands) -> tuple[Any, list[Operand]]:
        """The final carry, and the results after it."""
        carry, state, rest = cut(results, len(self.starts), len(self.written))
        write_back(self.written, state)
        return self.structure.build(like(value, x.form) for value, x in zip(carry, self.starts)), rest


def scan_over(
    f: Callable[..., object],
    init: object,
    xs: object,
    length: object,
    reverse: bool,
    name: str = "",
    index: Local | None = None,
) -> tuple[Any, object]:
    """`ft.scan`. `f` may use the `index`, which counts the rows."""
    name, (leaves, structure) = name or name_of(f), flatten(xs)
    stacks = [as_traced(leaf, "xs") for leaf in leaves]
    shapes = [x.array_type.shape for x in stacks]
    given = None if length is None else size_argument(length)
    lengths = [shape[:1] for shape in shapes] + ([] if given is None else [(given,)])
    if not (
        lengths and lengths[0] and all(same_shape(lengths[0], n) for n in lengths) and surely_at_least(lengths[0][0], 0)
    ):
        found = f"the shapes are {shapes} and length is {given}"
        raise InvalidValueError(
            f"scan needs one number of steps, from the first axis of xs or from length, but {found}", user_source()
        )

    def step(body: Body, carry: object) -> tuple[object, Packed]:
        slices = [
            body.parameter(ArrayType(x.dtype, x.array_type.shape[1:]), "scalar", Origin("the xs of scan"))
            for x in stacks
        ]
        result = _call_body(
            f,
            [carry, structure.build(iter(slices))],
            lambda: not (is_local(lengths[0][0]) or at_least(lengths[0][0], 1)),
        )
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise InvalidTypeError(f"{name} must return a pair (carry, y); y may be None", user_source())
        return result[0], Packed.of(result[1])

    try:
        with _no_rebinding(f):
            loop = _Loop(name, init, step)
    except _NeverRunsError:  # nothing says what a y is like, so the ys are what NumPy makes of an empty list
        return _copy(init), lift(np.array([])).copy()
    except _Unsettled as unsettled:
        if index or not surely_at_least(lengths[0][0], 1):
            raise
        return unsettled.after(lambda: _peeled_scan(f, init, structure, stacks, lengths[0][0], reverse, name))
    fixed, carried, ends, constants, starts = loop.boundary()
    graph = loop.body.graph(
        fixed + carried + [param for param, _ in loop.body.inputs[len(loop.starts) :]], ends + loop.extra.values
    )
    params = ScanParams(
        body=graph, length=lengths[0][0], reverse=bool(reverse), constants=len(fixed), carries=len(carried)
    )
    params = replace_params(params, index=index) if index else params
    carry, ys = loop.finish(current().apply(scan, constants + starts + [x.read() for x in stacks], params))
    return carry, loop.extra.unpack(ys)


def _peeled_scan(
    f: Callable[..., object],
    init: object,
    structure: Structure,
    stacks: Sequence[Tracer],
    length: Size,
    reverse: bool,
    name: str,
) -> tuple[Any, object]:
    """A scan whose first step stands apart."""
    first, rest = (-1, slice(-1)) if reverse else (0, slice(1, None))
    outcome = _call_body(f, [_copy(init), structure.build(_copy(x[first]) for x in stacks)], lambda: False)
    carry, y = typing.cast(tuple[object, object], outcome)
    carry, ys = scan_over(f, carry, structure.build(x[rest] for x in stacks), length - 1, reverse, name)
    rows, others = Packed.of(y), Packed.of(ys)
    pairs = [(new(row)[None], new(stack)) for row, stack in zip(rows.values, others.values, strict=True)]
    return carry, others.filled([tnp.concatenate(pair[::-1] if reverse else pair) for pair in pairs])


def while_loop(
    test: Callable[..., object], step: Callable[..., object], init: object, max_steps: object, name: str = ""
) -> Any:
    """`ft.while_loop`."""
    bound = None if max_steps is None else operator.index(plain(max_steps))
    if bound is not None and bound < 0:
        raise InvalidValueError(f"max_steps must not be negative, but is {bound}", user_source())

    def tested(carry: object) -> tuple[Tracer, object]:
        holds = converted(test)(_copy(carry))  # a copy, so that `init` never changes
        return new(_predicate(holds, "the condition of while_loop")), carry

    # The condition is the first carry: it is tested before the loop, and then at the end of each step.
    name = name or name_of(step)
    try:
        with _no_rebinding(test, step):
            start = tested(init)
            never_runs = partial(_is_known_to_be, False, current(), start[0].read())
            loop = _Loop(name, start, lambda _, carry: (tested(_call_body(step, [carry[1]], never_runs)), None))
    except _NeverRunsError:
        return _copy(init)
    except _Unsettled as unsettled:

        def peeled() -> Any:
            check(
                start[0], ValueError, f"{name} changes the type of its carry, so the loop must have at least one step"
            )
            carry = _call_body(step, [_copy(init)], lambda: False)
            return while_loop(test, step, carry, None if bound is None else max(bound - 1, 0), name)

        return unsettled.after(peeled)
    fixed, carried, ends, constants, starts = loop.boundary()
    params = WhileParams(body=loop.body.graph(fixed + carried, ends), constants=len(fixed), max_steps=bound)
    return loop.finish(current().apply(while_, constants + starts, params))[0][1]


def fori_loop(lower: object, upper: object, body: Callable[..., object], init: object) -> object:
    """`ft.fori_loop`: a scan if the bounds are known, whose index is then a size."""
    bounds = [as_traced(bound, "a bound of fori_loop") for bound in (lower, upper)]
    if any(x.shape or x.dtype.kind not in "iu" for x in bounds):
        raise InvalidTypeError(
            f"the bounds of fori_loop must be integers, not {bounds[0].array_type} and {bounds[1].array_type}",
            user_source(),
        )
    for x in bounds:
        if x.dtype == UINT64:
            current().source = user_source()
            fits = tnp.less(new(x.read()), 2**63)
            check(fits, OverflowError, "a bound of fori_loop does not fit in 64 bits with a sign")
    name = name_of(body)
    if any(isinstance(x, Tracer) and not isinstance(x, VaryingSize) for x in (lower, upper)):
        # As a `while`, it can take another number of steps in each lane of a vmap, and still be vectorized.
        first, stop = (new(cast_value(current(), x.read(), INT64), form="python") for x in bounds)

        def step(carry: tuple[Tracer, object]) -> tuple[Tracer, object]:
            following = tnp.add(carry[0], 1)  # which needs no check, since it is at most `stop`
            return new(following.read(), form="python"), converted(body)(*carry)

        return while_loop(lambda carry: carry[0] < stop, step, (first, init), None, name)[1]
    values = Range.of(lower, upper)
    index = values.index()
    try:
        return scan_over(
            lambda carry, _: (converted(body)(values.at(index.size), carry), None),
            init,
            None,
            values.length,
            False,
            name,
            index,
        )[0]
    except _Unsettled as unsettled:
        if not surely_at_least(values.limit, 1):
            raise
        return unsettled.after(lambda: fori_loop(values.at(1), upper, body, converted(body)(values.at(0), _copy(init))))


def branch(pred: object, functions: Sequence[Callable[..., object]], operands: Sequence[object]) -> object:
    """`ft.cond`."""
    predicate, bodies = (
        _predicate(pred, "the predicate of cond"),
        [Body(name_of(f), runs_as_is=True) for f in functions],
    )
    given, structure = flatten(tuple(operands))
    trace = current()

    def result_if(outcome: bool) -> object:
        never_runs = partial(_is_known_to_be, not outcome, trace, predicate)
        return _call_body(functions[0 if outcome else 1], structure.build(iter(given)), never_runs)

    try:
        with _no_rebinding(functions[0]), bodies[0].opened():
            first = Packed.of(result_if(True))
        with _no_rebinding(functions[1]), bodies[1].opened():
            others = flatten_like(first.structure, result_if(False), "the result of cond's second branch")
            second = Packed.of(first.structure.build(iter(others)))
    except _NeverRunsError:
        taken = functions[0 if evaluate(trace, predicate) else 1]
        return _copy(converted(taken)(*structure.build(iter(given))))
    if not _are_alike(first, second):
        raise InvalidTypeError(
            "the branches of cond must return alike trees, whose other leaves are equal", user_source()
        )
    _promote_results(bodies, first, second)

    trace.source = user_source()
    params, touched, written = cond_of(bodies, [first.values, second.values])
    outputs = trace.apply(cond, [predicate, *map(trace.read, touched)], params)
    results, state = cut(outputs, len(first.values))
    write_back(written, state)
    return first.unpack(results)


def _are_alike(first: Packed, second: Packed) -> bool:
    """Whether two trees have one structure, numbers in the same places, and equal leaves elsewhere."""
    if first.structure != second.structure:
        return False
    for form, a, b in zip(first.forms, first.leaves, second.leaves):
        if is_numeric(b) != bool(form) or (not form and a != b):
            return False
    return True


def _promote_results(bodies: Sequence[Body], first: Packed, second: Packed) -> None:
    """Give both branches' results one type. Only a Python number adapts to the other."""
    slots = [n for n, form in enumerate(first.forms) if form]
    for position, n in enumerate(slots):
        pair = [like(packed.values[position], packed.forms[n] or "array") for packed in (first, second)]
        dtype = result_type(*pair)
        dtypes_differ = any(x.form != "python" and x.dtype != dtype for x in pair)
        if not same_shape(*[x.array_type.shape for x in pair]) or dtypes_differ:
            message = (
                f"the branches of cond must return the same types, not {pair[0].array_type} and {pair[1].array_type}"
            )
            raise InvalidTypeError(message, user_source())
        for body, packed in zip(bodies, (first, second)):
            with body.opened():
                packed.values[position] = cast(like(packed.values[position], packed.forms[n] or "array"), dtype).read()
        first.forms[n] = second.forms[n] if first.forms[n] == "python" else first.forms[n]
